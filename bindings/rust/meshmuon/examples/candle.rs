//! Trains a candle model with Muon: `cargo run --example candle --features candle`.
//! The program fails unless the loss falls.

use candle_core::{bail, DType, Device, Module, Result, Tensor};
use candle_nn::{linear, loss, Activation, Optimizer, VarBuilder, VarMap};
use meshmuon::candle::{Config, Muon};
use meshmuon::Group;

fn main() -> Result<()> {
    let vars = VarMap::new();
    let builder = VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
    let model = candle_nn::seq()
        .add(linear(8, 24, builder.pp("first"))?)
        .add(Activation::Relu)
        .add(linear(24, 16, builder.pp("second"))?)
        .add(Activation::Relu)
        .add(linear(16, 4, builder.pp("head"))?);

    // The two hidden matrices go to Muon; the biases and the head go to AdamW.
    let config = Config::new()
        .muon(Group::muon().lr(0.02))
        .adamw(Group::adamw().lr(0.01));
    let mut optimizer = Muon::from_varmap(&vars, config)?;

    let inputs = Tensor::arange(0f32, 256.0, &Device::Cpu)?
        .sqr()?
        .sin()?
        .reshape((32, 8))?;
    let targets = (inputs.narrow(1, 0, 4)? * inputs.narrow(1, 4, 4)?)?;
    let mut losses = Vec::new();
    for _ in 0..60 {
        let loss = loss::mse(&model.forward(&inputs)?, &targets)?;
        optimizer.backward_step(&loss)?;
        losses.push(loss.to_scalar::<f32>()?);
    }

    let (first, last) = (losses[0], losses[losses.len() - 1]);
    println!("loss {first:.4} -> {last:.4}");
    if last.is_nan() || last > 0.2 * first {
        bail!("the loss did not fall");
    }
    Ok(())
}

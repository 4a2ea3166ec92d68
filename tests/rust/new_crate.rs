//! The program of a user's new crate; see `new_crate.sh`.

use meshmuon::{Optimizer, Param, Result, Tensors};

fn main() -> Result<()> {
    let mut optimizer = Optimizer::builder()
        .param(Param::new("w", [1, 2]))
        .build()?;
    let mut weight = [0.0f32; 2];
    optimizer.step(
        Tensors::new()
            .weight(0, &mut weight)
            .grad(0, &[3.0f32, 4.0]),
    )?;

    // A single row has one singular value, which starts at 1.
    let iterate = |x: f32, _| 3.4445 * x - 4.775 * x.powi(3) + 2.0315 * x.powi(5);
    let length = 0.02 * (0..5).fold(1.0, iterate);
    let errors = [weight[0] + 0.6 * length, weight[1] + 0.8 * length];
    assert!(errors.iter().all(|error| error.abs() < 1e-5), "{weight:?}");
    Ok(())
}

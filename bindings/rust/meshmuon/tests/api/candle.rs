use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{Optimizer, VarMap};
use meshmuon::candle::{route, Config, Muon, ADAMW_GROUP, MUON_GROUP};
use meshmuon::{Algorithm, Group};

use crate::rules;
use crate::support::*;

pub fn tensor(values: Vec<f32>, shape: &[usize]) -> Tensor {
    Tensor::from_vec(values, shape, &Device::Cpu).unwrap()
}

pub fn zeros(shape: &[usize]) -> Var {
    Var::zeros(shape, DType::F32, &Device::Cpu).unwrap()
}

pub fn values(var: &Var) -> Vec<f32> {
    var.to_dtype(DType::F32)
        .unwrap()
        .flatten_all()
        .unwrap()
        .to_vec1()
        .unwrap()
}

/// A loss whose gradient for `var` is `grad`.
fn loss(var: &Var, grad: Vec<f32>) -> Tensor {
    let var = var.to_dtype(DType::F32).unwrap();
    (&var * tensor(grad, var.dims()))
        .unwrap()
        .sum_all()
        .unwrap()
}

pub fn named<const N: usize>(vars: [(&str, &Var); N]) -> [(String, Var); N] {
    vars.map(|(name, var)| (name.to_owned(), var.clone()))
}

#[test]
fn matrices_follow_the_reference_and_the_rest_follow_candles_adamw() {
    let (matrix, bias, peer_bias) = (zeros(&[9, 4]), zeros(&[9]), zeros(&[9]));
    let config = Config::new().adamw(Group::adamw().lr(0.001));
    let mut muon =
        Muon::from_named(named([("fc.weight", &matrix), ("fc.bias", &bias)]), config).unwrap();
    let mut adamw = candle_nn::AdamW::new_lr(vec![peer_bias.clone()], 0.001).unwrap();
    let mut reference = Reference::new(&[0.0; 36], 4);
    for (seed, factor) in [(1, 1.0), (2, 0.5), (3, 2.0)] {
        muon.set_learning_rate(0.02 * factor);
        adamw.set_learning_rate(0.001 * factor);
        assert_eq!(muon.learning_rate(), 0.02 * factor);
        muon.backward_step(
            &(loss(&matrix, noise(seed, 36)) + loss(&bias, noise(seed, 9))).unwrap(),
        )
        .unwrap();
        adamw
            .backward_step(&loss(&peer_bias, noise(seed, 9)))
            .unwrap();
        reference.step(&noise(seed, 36), 0.02 * factor);
    }
    assert_close(&values(&matrix), &reference.weight, 1e-3);
    assert_close(&values(&bias), &widen(&values(&peer_bias)), 1e-4);
}

#[test]
fn matrices_may_follow_any_rule() {
    for algorithm in [Algorithm::NorMuon, Algorithm::AdaMuon, Algorithm::Dion3] {
        let group = rules::plain(algorithm).cautious(true);
        let var = Var::from_tensor(&tensor(noise(1, 60), &[6, 10])).unwrap();
        let mut muon = Muon::new(vec![var.clone()], Config::new().muon(group.clone())).unwrap();
        for seed in 2..5 {
            muon.backward_step(&loss(&var, noise(seed, 60))).unwrap();
        }
        assert_close(&values(&var), &rules::reference(&group), 1e-5);
    }
}

#[test]
fn a_transposed_gradient_and_a_bf16_variable_are_read_rightly() {
    let var = Var::zeros((9, 4), DType::BF16, &Device::Cpu).unwrap();
    let mut muon = Muon::new(vec![var.clone()], Config::new()).unwrap();
    let transposed = var.t().unwrap().to_dtype(DType::F32).unwrap();
    let loss = (transposed * tensor(noise(1, 36), &[4, 9]))
        .unwrap()
        .sum_all()
        .unwrap();
    muon.backward_step(&loss).unwrap();
    let mut reference = Reference::new(&[0.0; 36], 4);
    reference.step(&transpose(&noise(1, 36), 9), 0.02);
    assert_close(&values(&var), &reference.weight, 2e-2);
}

#[test]
fn replicas_order_variables_by_name_and_step_on_the_mean_gradient() {
    let names = [
        "h.weight", "c.weight", "f.weight", "a.weight", "e.weight", "b.weight",
    ];
    let results = on_ranks(2, |mesh| {
        let vars = VarMap::new();
        vars.data()
            .lock()
            .unwrap()
            .extend(names.map(|name| (name.to_owned(), zeros(&[6, 4]))));
        let config = Config::new().data_parallel(mesh);
        let refused = Muon::new(vars.all_vars(), config.clone()).unwrap_err();
        assert!(refused.to_string().contains("from_varmap"));

        let mut muon = Muon::from_varmap(&vars, config).unwrap();
        assert!(muon.inner().params().is_sorted_by_key(|param| &param.name));
        let var = vars.data().lock().unwrap()["c.weight"].clone();
        muon.backward_step(&loss(&var, noise(mesh.rank() as u64, 24)))
            .unwrap();
        values(&var)
    });
    let mean: Vec<f32> = noise(0, 24)
        .iter()
        .zip(noise(1, 24))
        .map(|(a, b)| (a + b) / 2.0)
        .collect();
    let mut reference = Reference::new(&[0.0; 24], 4);
    reference.step(&mean, 0.02);
    assert_close(&results[0], &reference.weight, 1e-3);
    assert_eq!(results[0], results[1]);
}

#[test]
fn a_tied_variable_is_updated_once_by_adamw_and_an_unused_one_not_at_all() {
    let (tied, unused) = (
        zeros(&[6, 4]),
        Var::ones((3, 2), DType::F32, &Device::Cpu).unwrap(),
    );
    let vars = named([
        ("decoder.weight", &tied),
        ("wte.weight", &tied),
        ("x.weight", &unused),
    ]);
    let config = Config::new().muon(Group::muon().weight_decay(0.5));
    let mut muon = Muon::from_named(vars, config).unwrap();
    muon.backward_step(&loss(&tied, vec![1.0; 24])).unwrap();
    assert_close(&values(&tied), &[-0.001; 24], 1e-4);
    assert_eq!(values(&unused), [1.0; 6]);
}

#[test]
fn routing_goes_by_a_variables_own_module_and_its_shape() {
    let cases: [(&str, &[usize], usize); 8] = [
        ("model.embed_tokens.weight", &[10, 4], ADAMW_GROUP),
        ("lm_head.weight", &[10, 4], ADAMW_GROUP),
        ("output.weight", &[10, 4], ADAMW_GROUP),
        ("norm.weight", &[4], ADAMW_GROUP),
        ("cls_token", &[1, 1, 4], ADAMW_GROUP),
        ("blk.0.attn_output.weight", &[4, 4], MUON_GROUP),
        ("attention.output.dense.weight", &[4, 4], MUON_GROUP),
        ("conv.weight", &[8, 3, 5], MUON_GROUP),
    ];
    for (name, shape, group) in cases {
        let builder = meshmuon::Optimizer::builder()
            .group(Group::muon())
            .group(Group::adamw());
        let optimizer = builder.param(route(name, shape)).build().unwrap();
        assert_eq!(optimizer.params()[0].group, group, "{name}");
    }
}

#[test]
fn an_f64_variable_is_refused_by_name() {
    let var = Var::zeros((2, 3), DType::F64, &Device::Cpu).unwrap();
    let error = Muon::from_named(named([("wide", &var)]), Config::new()).unwrap_err();
    assert!(error.to_string().contains("wide is F64"), "{error}");
}

#[test]
fn warnings_reach_the_handler() {
    let (sender, warnings) = std::sync::mpsc::channel();
    let config = Config::new().on_warning(move |text| sender.send(text.to_owned()).unwrap());
    let matrix = zeros(&[2, 3]);
    let mut muon = Muon::from_named(named([("fc.weight", &matrix)]), config).unwrap();
    for _ in 0..50 {
        muon.backward_step(&loss(&matrix, vec![f32::NAN; 6]))
            .unwrap();
    }
    assert!(
        warnings
            .try_iter()
            .filter(|text| text.contains("fc.weight"))
            .count()
            > 1
    );
}

pub fn store(var: &Var, grad: Tensor) -> GradStore {
    let mut grads = GradStore::default();
    grads.insert(var, grad);
    grads
}

#[test]
fn a_gradient_may_be_any_view_even_of_its_own_variable() {
    let wide = tensor(noise(2, 80), &[8, 10]);
    type View<'a> = &'a dyn Fn(&Var) -> candle_core::Result<Tensor>;
    let views: [View; 5] = [
        &|_| wide.narrow(0, 2, 4)?.narrow(1, 3, 6),
        &|_| wide.flatten_all()?.narrow(0, 7, 24),
        &|_| wide.narrow(0, 1, 1)?.narrow(1, 0, 6)?.broadcast_as((4, 6)),
        &|_| wide.narrow(0, 0, 6)?.narrow(1, 0, 4),
        &|var| Ok(var.detach()),
    ];
    for view in views {
        let var = Var::from_tensor(&tensor(noise(1, 24), &[4, 6])).unwrap();
        let grad = view(&var).unwrap();
        let mut reference = Reference::new(&noise(1, 24), 6);
        reference.step(&grad.flatten_all().unwrap().to_vec1().unwrap(), 0.02);
        let mut muon = Muon::new(vec![var.clone()], Config::new()).unwrap();
        muon.step(&store(&var, grad)).unwrap();
        assert_close(&values(&var), &reference.weight, 1e-5);
    }
}

#[test]
fn one_ranks_bad_gradient_is_reported_on_all_and_changes_nothing() {
    for averages in [true, false] {
        let errors = on_ranks(2, |mesh| {
            let var = zeros(&[2, 3]);
            let config = match averages {
                true => Config::new().data_parallel(mesh),
                false => Config::new().optimizer(meshmuon::Optimizer::builder().mesh(mesh)),
            };
            let mut muon = Muon::from_named(named([("w", &var)]), config).unwrap();
            let good = tensor(noise(1, 6), &[2, 3]);
            let grad = good.to_dtype([DType::F32, DType::F64][mesh.rank()]);
            let error = muon.step(&store(&var, grad.unwrap())).unwrap_err();
            assert_eq!(values(&var), [0.0; 6]);
            muon.step(&store(&var, good)).unwrap();
            error.to_string()
        });
        assert!(errors[0].contains("rank 1"), "{errors:?}");
        assert!(errors[1].contains("the gradient of w is F64"), "{errors:?}");
    }
}

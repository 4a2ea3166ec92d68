//! `tests/interop/newer_library.c` plays a later libmuon, which reports 99 for every enum.

use meshmuon::*;

use crate::support::*;

#[test]
#[ignore = "needs the stand-in preloaded; the suite rust_newer_library does that"]
fn values_that_the_crate_does_not_know_fail_no_call() {
    let mut optimizer = alone(Param::new("w", [4, 3]));
    let (mut weight, grad) = ([0.0f32; 12], noise(1, 12));
    let stats = optimizer.step(Tensors::new().weight(0, &mut weight).grad(0, &grad));
    assert_eq!(format!("{:?}", stats.unwrap().outcomes), "[Unknown(99)]");
    let mut reference = Reference::new(&[0.0; 12], 3);
    reference.step(&grad, 0.02);
    assert_close(&weight, &reference.weight, 1e-3);

    let precision = optimizer.info().unwrap().precision;
    let strategy = optimizer.matrix_info(0).unwrap().strategy;
    assert_eq!(
        format!("{precision:?} {strategy:?}"),
        "Unknown(99) Unknown(99)"
    );
    assert_refused(
        optimizer.state::<f32>(0, Role::Momentum),
        "is Unknown(99), not F32",
    );

    let error = optimizer.mesh().abort().unwrap_err();
    assert_eq!(format!("{:?}", error.kind()), "Unknown(99)");
    assert!(error.message().starts_with("MUON_ERROR_NEWER: "), "{error}");
}

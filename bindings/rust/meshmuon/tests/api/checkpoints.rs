use meshmuon::*;

use crate::support::*;

fn step(optimizer: &mut Optimizer, shard: &mut [f32], seed: u64) {
    let grad = local(&optimizer.params()[0], &noise(seed, 35));
    optimizer
        .step(Tensors::new().weight(0, shard).grad(0, grad))
        .unwrap();
}

#[test]
fn a_checkpoint_of_two_ranks_resumes_exactly_on_one_or_three() {
    let folder = Scratch::new("resume");
    let unbroken = on_ranks(2, |mesh| {
        let mut optimizer = sharded(mesh, [7, 5]);
        let mut shard = vec![0.0; optimizer.params()[0].local_elements];
        step(&mut optimizer, &mut shard, 1);
        optimizer
            .save_with_weights(&folder.0, Tensors::new().weight(0, &shard))
            .unwrap();
        step(&mut optimizer, &mut shard, 2);
        shard
    });
    for ranks in [1, 3] {
        let resumed = on_ranks(ranks, |mesh| {
            let mut optimizer = sharded(mesh, [7, 5]);
            let mut shard = vec![9.0; optimizer.params()[0].local_elements];
            optimizer
                .load_with_weights(&folder.0, Tensors::new().weight(0, &mut shard))
                .unwrap();
            step(&mut optimizer, &mut shard, 2);
            assert_eq!(optimizer.step_counts().unwrap(), [2]);
            shard
        });
        assert_eq!(resumed.concat(), unbroken.concat());
    }
}

#[test]
fn the_callers_state_loads_into_the_librarys() {
    let (folder, momentum) = (Scratch::new("state"), noise(1, 6));
    let tensors = Tensors::new().with(Role::Momentum, 0, &momentum);
    alone(Param::new("w", [2, 3]).caller_state(true))
        .save(&folder.0, tensors)
        .unwrap();
    let mut optimizer = alone(Param::new("w", [2, 3]));
    optimizer.load(&folder.0, Tensors::new()).unwrap();
    assert_eq!(optimizer.state::<f32>(0, Role::Momentum).unwrap(), momentum);
}

#[test]
fn a_missing_checkpoint_is_an_io_error_that_names_the_folder() {
    let folder = Scratch::new("missing");
    let error = alone(Param::new("w", [2, 3]))
        .load(&folder.0, Tensors::new())
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Io);
    assert!(
        error.message().contains(folder.0.to_str().unwrap()),
        "{error}"
    );
}

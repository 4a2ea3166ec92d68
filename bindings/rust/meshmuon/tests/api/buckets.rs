use std::time::Duration;

use meshmuon::*;

use crate::support::*;

#[test]
fn unsharding_gathers_uneven_shards_while_other_work_runs() {
    let whole = noise(1, 15);
    let results = on_ranks(2, |mesh| {
        let optimizer = sharded(mesh, [5, 3]);
        let mut full = vec![0.0f32; 15];
        let shard = local(&optimizer.params()[0], &whole);
        let tensors = Tensors::new()
            .weight(0, shard)
            .with(Role::FullWeight, 0, &mut full);
        let bucket = optimizer.bucket(0).unwrap();
        let meanwhile = |request: &Request| request.query(Duration::from_secs(60));
        assert!(bucket
            .unshard_while(tensors, &CollectiveOptions::new(), meanwhile)
            .unwrap());
        full
    });
    assert_eq!(results, [whole.clone(), whole]);
}

#[test]
fn reducing_gives_each_rank_the_mean_or_the_sum_of_its_rows() {
    for (reduction, factor) in [(Reduction::Mean, 1.5), (Reduction::Sum, 3.0)] {
        let times = |factor: f32| {
            (0..15)
                .map(|index| factor * index as f32)
                .collect::<Vec<_>>()
        };
        let shards = on_ranks(2, |mesh| {
            let optimizer = sharded(mesh, [5, 3]);
            let mut grad = vec![0.0f32; optimizer.params()[0].local_elements];
            let tensors = Tensors::new().with(Role::FullGrad, 0, times(mesh.rank() as f32 + 1.0));
            let options = CollectiveOptions::new().reduction(reduction);
            optimizer
                .bucket(0)
                .unwrap()
                .reduce(tensors.grad(0, &mut grad), &options)
                .unwrap();
            grad
        });
        assert_eq!(shards.concat(), times(factor));
    }
}

#[test]
fn with_tensor_parallelism_the_full_tensor_is_this_ranks_slice() {
    let whole = noise(1, 24);
    on_each(&mesh_of(2).axis("tp", 2).build_threads().unwrap(), |mesh| {
        let param = Param::new("w", [4, 6]).placements([Placement::Shard(0), Placement::Shard(1)]);
        let optimizer = Optimizer::builder()
            .mesh(mesh)
            .param(param)
            .build()
            .unwrap();
        let mut slice = vec![0.0f32; 12];
        let tensors = Tensors::new()
            .weight(0, local(&optimizer.params()[0], &whole))
            .with(
                Role::FullWeight,
                0,
                Tensor::from(&mut slice).shaped([4, 3]).unwrap(),
            );
        let options = CollectiveOptions::new().mesh(&mesh.select(&["shard"]).unwrap());
        optimizer
            .bucket(0)
            .unwrap()
            .unshard(tensors, &options)
            .unwrap();
        let halves = whole.chunks(3).skip(mesh.axes()[1].coordinate).step_by(2);
        assert_eq!(slice, halves.flatten().copied().collect::<Vec<_>>());
    });
}

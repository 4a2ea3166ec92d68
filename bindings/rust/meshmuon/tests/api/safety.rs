//! What safe code may try, and what it gets. The compile-fail cases are in the documentation of
//! `Step` and `Request`.

use std::panic::{catch_unwind, AssertUnwindSafe};

use meshmuon::*;

use crate::support::*;

#[test]
fn handles_and_tensors_cross_threads() {
    fn shareable<T: Send + Sync>() {}
    shareable::<(
        Mesh,
        MeshBuilder,
        Optimizer,
        OptimizerBuilder,
        Bucket,
        Tensors,
        Error,
    )>();

    let mut optimizer = alone(Param::new("w", [5, 3]));
    let mut weight = vec![0.0; 15];
    let tensors = Tensors::new().weight(0, &mut weight).grad(0, noise(1, 15));
    std::thread::scope(|scope| scope.spawn(move || optimizer.step(tensors)).join())
        .unwrap()
        .unwrap();
    assert_eq!(weight, first_step(Param::new("w", [5, 3]), &noise(1, 15)));
}

#[test]
fn layouts_that_leave_their_memory_are_refused() {
    let mut memory = [0.0f32; 6];
    assert_refused(Tensor::from(&memory).shaped([2, 4]), "6 elements");
    assert_refused(Tensor::from(&memory).shaped([usize::MAX, 2]), "6 elements");
    assert_refused(Tensor::from(&memory).strided([2, 3], [1], 0), "one stride");
    for (strides, offset) in [
        ([3, 1], 1),
        ([-3, 1], 2),
        ([isize::MAX, isize::MIN], 0),
        ([0, 0], 6),
    ] {
        assert_refused(
            Tensor::from(&memory).strided([2, 3], strides, offset),
            "outside",
        );
    }
    assert!(Tensor::from(&memory).strided([2, 3], [0, 1], 0).is_ok());
    assert_refused(
        Tensor::from(&mut memory).strided([2, 3], [0, 1], 0),
        "overlaps",
    );
    assert_refused(
        Tensor::from(&mut memory).strided([2, 3], [2, 1], 0),
        "overlaps",
    );
}

#[test]
fn a_buffer_of_the_wrong_size_is_refused_in_every_role() {
    let attention = Attention::new(AttentionKind::Q, 4, 1);
    let param = Param::new("w", [4, 3])
        .caller_state(true)
        .master_weights(true)
        .attention(attention);
    let builder = Optimizer::builder()
        .group(Group::muon().qk_threshold(1.0))
        .param(param);
    let mut optimizer = builder.build().unwrap();
    let roles = [
        Role::Weight,
        Role::Grad,
        Role::Momentum,
        Role::Master,
        Role::Update,
        Role::Logits,
    ];
    let mut attempt = |wrong: Option<Role>, shape: &[usize]| {
        let mut buffers = roles.map(|role| vec![1.0f32; if role == Role::Logits { 4 } else { 12 }]);
        let mut tensors = Tensors::new();
        for (role, buffer) in roles.into_iter().zip(&mut buffers) {
            if wrong == Some(role) {
                let short = &mut buffer[..shape.iter().product()];
                tensors.push(role, 0, Tensor::from(short).shaped(shape).unwrap());
            } else if role != Role::Update {
                tensors.push(role, 0, buffer);
            }
        }
        optimizer.step(tensors)
    };
    for role in roles {
        for shape in [&[3][..], &[0], &[], &[1, 3]] {
            assert_refused(attempt(Some(role), shape), "its shape is");
        }
    }
    assert_eq!(attempt(None, &[]).unwrap().num_updated, 1);
}

#[test]
fn short_buffers_are_refused_by_collectives_and_by_orthogonalize() {
    let bucket = alone(Param::new("w", [4, 3])).bucket(0).unwrap();
    let (mut whole, mut short, options) = ([0.0f32; 12], [0.0f32; 11], CollectiveOptions::new());
    let tensors = Tensors::new()
        .weight(0, &whole)
        .with(Role::FullWeight, 0, &mut short);
    assert_refused(bucket.unshard(tensors, &options), "its shape is");
    let tensors = Tensors::new()
        .grad(0, &mut whole)
        .with(Role::FullGrad, 0, &short);
    assert_refused(bucket.reduce(tensors, &options), "its shape is");
    let input = Tensor::from(&whole).shaped([4, 3]).unwrap();
    assert_refused(Orthogonalizer::new().run(input, &mut short), "output");
}

#[test]
fn read_only_memory_is_never_written() {
    let (values, options) = ([1.0f32; 12], CollectiveOptions::new());
    let mut optimizer = alone(Param::new("w", [4, 3]));
    let bucket = optimizer.bucket(0).unwrap();
    let both = || Tensors::new().weight(0, &values).grad(0, &values);
    assert_refused(optimizer.step(both()), "w: the Weight is written");
    assert_refused(
        optimizer.step(both().with(Role::Update, 0, &values)),
        "the Update is written",
    );
    assert_refused(
        optimizer.load_with_weights("unused", both()),
        "the Weight is written",
    );
    let full = |role| both().with(role, 0, &values);
    assert_refused(
        bucket.unshard(full(Role::FullWeight), &options),
        "the FullWeight is written",
    );
    assert_refused(
        bucket.reduce(full(Role::FullGrad), &options),
        "the Grad is written",
    );
    let matrix = Tensor::from(&values).shaped([4, 3]).unwrap();
    assert_refused(
        Orthogonalizer::new().run_in_place(matrix),
        "the output is written",
    );
    assert_eq!(optimizer.step_counts().unwrap(), [0]);
}

#[test]
fn memory_of_the_wrong_device_is_refused() {
    let mut optimizer = alone(Param::new("w", [4, 3]));
    let mut weight = [0.0f32; 12];
    // SAFETY: the call is refused before anything is read.
    let on_gpu = unsafe { Tensor::from_device_ptr(4096 as *mut _, 12, DType::F32) };
    let tensors = Tensors::new().weight(0, &mut weight).grad(0, on_gpu);
    assert_refused(optimizer.step(tensors), "w: the Grad is in Cuda memory");
    let tensors = Tensors::new().weight(0, &mut weight);
    assert_refused(
        optimizer.prepare_graph(tensors, &StepOptions::new()),
        "needs Cuda memory",
    );
}

#[test]
fn a_refusal_on_one_rank_reaches_the_other_and_changes_nothing() {
    let grad = noise(1, 12);
    let shards = on_ranks(2, |mesh| {
        let mut optimizer = sharded(mesh, [4, 3]);
        let (mut shard, grad) = ([0.0f32; 6], local(&optimizer.params()[0], &grad));
        let weight = if mesh.rank() == 1 {
            Tensor::from(&shard)
        } else {
            Tensor::from(&mut shard)
        };
        let refused = optimizer.step(Tensors::new().weight(0, weight).grad(0, &grad));
        assert_refused(refused, if mesh.rank() == 1 { "&mut" } else { "rank 1" });
        optimizer
            .step(Tensors::new().weight(0, &mut shard).grad(0, &grad))
            .unwrap();
        shard
    });
    assert_eq!(shards.concat(), first_step(Param::new("w", [4, 3]), &grad));
}

#[test]
fn a_description_that_rust_refuses_is_refused_on_every_rank() {
    let errors = on_ranks(2, |mesh| {
        let name = if mesh.rank() == 1 { "a\0b" } else { "ab" };
        Optimizer::builder()
            .mesh(mesh)
            .param(Param::new(name, [2, 3]))
            .build()
            .unwrap_err()
    });
    assert_eq!(
        errors[0].kind(),
        ErrorKind::InvalidArgument,
        "{}",
        errors[0]
    );
    assert!(errors[1].message().contains("NUL"), "{}", errors[1]);
}

#[test]
fn a_panic_or_an_error_in_mid_step_ends_the_step_before_the_buffers_return() {
    let grad = noise(1, 96 * 64);
    let expected = first_step(Param::new("w", [96, 64]), &grad);
    for panics in [true, false] {
        let mut optimizer = alone(Param::new("w", [96, 64]));
        let mut weight = vec![0.0; grad.len()];
        let tensors = Tensors::new().weight(0, &mut weight).grad(0, &grad);
        let interrupt = |_: &Step| match panics {
            true => panic!("in the backward pass"),
            false => Err(Error::new(ErrorKind::Io, "no data")),
        };
        let step = || optimizer.step_while(tensors, &StepOptions::new(), interrupt);
        match catch_unwind(AssertUnwindSafe(step)) {
            Ok(result) => assert_eq!(result.unwrap_err().message(), "no data"),
            Err(_) => assert!(panics),
        }
        assert_eq!(weight, expected);
    }
}

#[test]
fn an_early_step_that_lacks_a_bucket_is_an_error_and_not_a_hang() {
    let mut optimizer = alone(Param::new("w", [4, 3]));
    let result = optimizer.step_while(Tensors::new(), &StepOptions::new().early(true), |_| {
        Result::<()>::Ok(())
    });
    assert_eq!(result.unwrap_err().kind(), ErrorKind::InvalidState);
}

#[test]
fn a_bucket_outlives_its_optimizer_and_mesh() {
    let bucket = sharded(&mesh_of(1).build().unwrap(), [2, 2])
        .bucket(0)
        .unwrap();
    let (weight, mut full) = ([1.0f32, 2.0, 3.0, 4.0], [0.0f32; 4]);
    let tensors = Tensors::new()
        .weight(0, &weight)
        .with(Role::FullWeight, 0, &mut full);
    bucket.unshard(tensors, &CollectiveOptions::new()).unwrap();
    assert_eq!(full, weight);
}

#[test]
fn indices_and_sizes_out_of_range_are_errors() {
    let mut optimizer = alone(Param::new("w", [4, 3]));
    for index in [1, 1 << 32, usize::MAX] {
        assert_refused(optimizer.bucket(index), "bucket");
        assert_refused(optimizer.state::<f32>(index, Role::Momentum), "param");
        assert_refused(
            optimizer.step(Tensors::new().grad(index, &[0.0f32; 12])),
            "param",
        );
    }
    assert_refused(optimizer.set_step_counts(&[1, 2]), "param");
    assert_refused(
        Optimizer::builder()
            .param(Param::new("w", [usize::MAX, 2]))
            .build(),
        "w",
    );
    let flat = TensorBox {
        rank: 0,
        origin: vec![0],
        extent: vec![4],
        local_origin: vec![],
    };
    assert_refused(
        Optimizer::builder()
            .param(Param::new("w", [2, 2]).boxes([flat]))
            .build(),
        "2 dimensions",
    );
    assert_refused(
        Mesh::builder().axis("shard", usize::MAX).build_threads(),
        "at most 65536",
    );
}

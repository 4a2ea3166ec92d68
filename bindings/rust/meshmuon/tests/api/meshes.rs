use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use meshmuon::*;

use crate::support::*;

#[test]
fn meshes_are_selected_flattened_and_reshaped_by_name() {
    let mesh = Mesh::builder()
        .axis("replicate", 2)
        .axis("shard", 3)
        .axis("tp", 2)
        .build_plan_only(9)
        .unwrap();
    let coordinates: Vec<_> = mesh.axes().iter().map(|axis| axis.coordinate).collect();
    assert_eq!(coordinates, [1, 1, 1]);
    assert_eq!(mesh.transport(), TransportKind::PlanOnly);
    assert_eq!(mesh.select(&["shard"]).unwrap().root_ranks(), [7, 9, 11]);

    let flat = mesh.flatten(&["replicate", "shard"], "dp").unwrap();
    let first = &flat.axes()[0];
    assert_eq!(
        (first.name.as_str(), first.size, first.coordinate),
        ("dp", 6, 4)
    );

    let axes = [Axis::new("ep", 4).bandwidth(1e9), Axis::new("rest", 3)];
    let reversed: Vec<usize> = (0..12).rev().collect();
    assert_eq!(mesh.reshape(&axes, Some(&reversed)).unwrap().rank(), 2);
    assert_refused(mesh.reshape(&axes, Some(&[0, 1])), "2 ranks are listed");
    assert_refused(mesh.select(&["pipeline"]), "pipeline");
}

#[test]
fn the_thread_count_can_change() {
    let mesh = Mesh::builder().num_threads(1).build().unwrap();
    mesh.set_num_threads(3).unwrap();
    assert_eq!(mesh.num_threads().unwrap(), 3);
}

#[test]
fn a_silent_peer_is_a_timeout_and_an_abort_ends_the_wait() {
    let create = |mesh: &Mesh| {
        Optimizer::builder()
            .mesh(mesh)
            .param(Param::new("w", [2, 3]))
            .build()
    };
    let meshes = mesh_of(2)
        .timeout(Duration::from_millis(50))
        .build_threads()
        .unwrap();
    assert_eq!(create(&meshes[0]).unwrap_err().kind(), ErrorKind::Timeout);

    let meshes = mesh_of(2).build_threads().unwrap();
    thread::scope(|scope| {
        let waiting = scope.spawn(|| create(&meshes[0]));
        meshes[0].abort().unwrap();
        assert_eq!(
            waiting.join().unwrap().unwrap_err().kind(),
            ErrorKind::Aborted
        );
    });
}

#[test]
fn the_logger_lives_as_long_as_the_last_handle_and_may_panic() {
    let lines = Arc::new(Mutex::new(Vec::new()));
    let kept = lines.clone();
    let log = move |level, line: &str| {
        kept.lock().unwrap().push((level, line.to_owned()));
        assert_ne!(
            level,
            LogLevel::Warning,
            "a logger's panic must not reach C"
        );
    };
    let mut optimizer = sharded(&mesh_of(1).log(log).build().unwrap(), [2, 2]);
    let stats = optimizer.step(
        Tensors::new()
            .weight(0, &mut [0.0f32; 4])
            .grad(0, &[f32::NAN; 4]),
    );
    assert!(stats.unwrap().skipped);
    assert!(lines
        .lock()
        .unwrap()
        .iter()
        .any(|(level, _)| *level == LogLevel::Warning));
    drop(optimizer);
    assert_eq!(Arc::strong_count(&lines), 1);
}

/// Sender, receiver and tag.
type Route = (usize, usize, u32);

#[derive(Default)]
struct Post {
    queues: Mutex<HashMap<Route, VecDeque<Vec<u8>>>>,
    arrived: Condvar,
}

struct Mailbox(usize, Arc<Post>);

impl Transport for Mailbox {
    fn exchange(&self, exchange: Exchange<'_>) -> Result<()> {
        let Self(rank, post) = self;
        let mut queues = post.queues.lock().unwrap();
        for (peer, bytes) in exchange.sends {
            queues
                .entry((*rank, peer, exchange.tag))
                .or_default()
                .push_back(bytes.to_vec());
        }
        post.arrived.notify_all();
        for (peer, bytes) in exchange.receives {
            let route = (peer, *rank, exchange.tag);
            let waited = post
                .arrived
                .wait_timeout_while(queues, exchange.timeout, |queues| {
                    queues.entry(route).or_default().is_empty()
                });
            queues = waited.unwrap().0;
            let message = queues.entry(route).or_default().pop_front();
            bytes.copy_from_slice(&message.ok_or(Error::new(ErrorKind::Timeout, "no mail"))?);
        }
        Ok(())
    }
}

#[test]
fn a_transport_written_in_rust_carries_a_step_and_is_dropped_afterwards() {
    let (post, grad) = (Arc::new(Post::default()), noise(1, 35));
    let train = |rank| {
        let mesh = mesh_of(2)
            .build_with_transport(rank, Mailbox(rank, post.clone()))
            .unwrap();
        let mut optimizer = sharded(&mesh, [7, 5]);
        let grad = local(&optimizer.params()[0], &grad);
        let mut shard = vec![0.0; grad.len()];
        optimizer
            .step(Tensors::new().weight(0, &mut shard).grad(0, grad))
            .unwrap();
        mesh.shutdown().unwrap();
        shard
    };
    let shards = thread::scope(|scope| {
        [0, 1]
            .map(|rank| scope.spawn(move || train(rank)))
            .map(|rank| rank.join().unwrap())
    });
    assert_eq!(shards.concat(), first_step(Param::new("w", [7, 5]), &grad));
    assert_eq!(Arc::strong_count(&post), 1);
}

#[test]
fn a_transports_error_or_panic_becomes_the_calls_error() {
    struct Broken(Option<ErrorKind>);
    impl Transport for Broken {
        fn exchange(&self, _: Exchange<'_>) -> Result<()> {
            Err(Error::new(
                self.0.expect("no kind"),
                "the cable is cut. ".repeat(1000),
            ))
        }
    }
    let failure = |kind| {
        let mesh = mesh_of(2).build_with_transport(0, Broken(kind));
        let builder = Optimizer::builder().param(Param::new("w", [2, 3]));
        mesh.and_then(|mesh| builder.mesh(&mesh).build())
            .unwrap_err()
    };
    let timeout = failure(Some(ErrorKind::Timeout));
    assert!(
        timeout.kind() == ErrorKind::Timeout && timeout.message().contains("cable"),
        "{timeout}"
    );
    let panic = failure(None);
    assert!(
        panic.kind() == ErrorKind::Transport && panic.message().contains("panicked"),
        "{panic}"
    );
}

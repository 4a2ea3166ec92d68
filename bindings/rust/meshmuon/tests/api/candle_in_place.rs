//! What holds from candle 0.11.1 on, where a step takes the tensors' own locks.

use candle_core::StorageRef;
use candle_nn::Optimizer;
use meshmuon::candle::{Config, Muon};

use crate::allocations::bytes_allocated_by;
use crate::candle::{named, store, tensor, values, zeros};
use crate::support::*;

#[test]
fn a_step_copies_neither_weights_nor_gradients() {
    let (rows, columns) = (8, 4096);
    let var = zeros(&[rows, columns]);
    let mut muon = Muon::new(vec![var.clone()], Config::new()).unwrap();
    let grad = tensor(noise(1, rows * columns), &[columns, rows]);
    let grads = store(&var, grad.t().unwrap());
    let allocated = bytes_allocated_by(|| muon.step(&grads).unwrap());
    assert!(allocated < rows * columns, "{allocated} bytes");
    assert!(bytes_allocated_by(|| drop(values(&var))) >= 4 * rows * columns);

    let mut reference = Reference::new(&vec![0.0; rows * columns], columns);
    reference.step(&transpose(&noise(1, rows * columns), rows), 0.02);
    assert_close(&values(&var), &reference.weight, 1e-3);
}

#[test]
fn a_thread_that_locks_the_variables_in_another_order_does_not_hang_a_step() {
    let (first, second) = (zeros(&[2, 3]), zeros(&[2, 3]));
    let vars = named([("a", &first), ("b", &second)]);
    let mut muon = Muon::from_named(vars, Config::new()).unwrap();
    let grads = store(&first, tensor(noise(1, 6), &[2, 3]));
    std::thread::scope(|scope| {
        let lock = StorageRef::rwlock(&first.storage_and_layout().0);
        let held = second.storage_and_layout().0;
        scope.spawn(|| muon.step(&grads).unwrap());
        while !lock.is_locked_exclusive() {
            std::thread::yield_now();
        }
        drop((lock.read(), held));
    });
    assert_ne!(values(&first), [0.0; 6]);
}

use std::fmt::Debug;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, process, thread};

use meshmuon::*;

/// Repeatable numbers in [-1, 1).
pub fn noise(seed: u64, count: usize) -> Vec<f32> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut next = || {
        state = state
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..count).map(|_| next()).collect()
}

pub fn mesh_of(ranks: usize) -> MeshBuilder {
    Mesh::builder()
        .axis("shard", ranks)
        .num_threads(1)
        .timeout(Duration::from_secs(60))
}

pub fn on_each<T: Send>(meshes: &[Mesh], work: impl Fn(&Mesh) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let ranks: Vec<_> = meshes
            .iter()
            .map(|mesh| scope.spawn(|| work(mesh)))
            .collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

pub fn on_ranks<T: Send>(ranks: usize, work: impl Fn(&Mesh) -> T + Sync) -> Vec<T> {
    on_each(&mesh_of(ranks).build_threads().unwrap(), work)
}

pub fn alone(param: Param) -> Optimizer {
    Optimizer::builder().param(param).build().unwrap()
}

/// An optimizer for one matrix "w", cut by rows.
pub fn sharded(mesh: &Mesh, shape: [usize; 2]) -> Optimizer {
    let param = Param::new("w", shape).placements([Placement::Shard(0)]);
    Optimizer::builder()
        .mesh(mesh)
        .param(param)
        .build()
        .unwrap()
}

/// This rank's elements of a row-major matrix, box by box.
pub fn local(info: &ParamInfo, whole: &[f32]) -> Vec<f32> {
    let mut values = Vec::new();
    for held in &info.boxes {
        for row in held.origin[0]..held.origin[0] + held.extent[0] {
            let first = row * info.shape[1] + held.origin[1];
            values.extend(&whole[first..first + held.extent[1]]);
        }
    }
    values
}

/// The weight after one step from zero on one rank.
pub fn first_step(param: Param, grad: &[f32]) -> Vec<f32> {
    let mut weight = vec![0.0; grad.len()];
    alone(param)
        .step(Tensors::new().weight(0, &mut weight).grad(0, grad))
        .unwrap();
    weight
}

fn product(left: &[f64], right: &[f64], inner: usize) -> Vec<f64> {
    let columns = right.len() / inner;
    let entry = |row: &[f64], j: usize| (0..inner).map(|k| row[k] * right[k * columns + j]).sum();
    left.chunks(inner)
        .flat_map(|row| (0..columns).map(move |j| entry(row, j)))
        .collect()
}

pub fn transpose<T: Copy>(matrix: &[T], columns: usize) -> Vec<T> {
    (0..columns)
        .flat_map(|j| matrix.iter().skip(j).step_by(columns).copied())
        .collect()
}

/// The standard Newton-Schulz iteration in fp64.
pub fn newton_schulz(matrix: &[f64], columns: usize, table: &[[f64; 3]]) -> Vec<f64> {
    let rows = matrix.len() / columns;
    let norm = matrix.iter().map(|x| x * x).sum::<f64>().sqrt();
    let mut x: Vec<f64> = matrix.iter().map(|x| x / norm).collect();
    for [a, b, c] in table {
        let gram = product(&x, &transpose(&x, columns), columns);
        let square = product(&gram, &gram, rows);
        let mixed: Vec<f64> = gram
            .iter()
            .zip(square)
            .map(|(g, s)| b * g + c * s)
            .collect();
        x = product(&mixed, &x, rows)
            .iter()
            .zip(&x)
            .map(|(m, x)| a * x + m)
            .collect();
    }
    x
}

pub const JORDAN: [[f64; 3]; 5] = [[3.4445, -4.7750, 2.0315]; 5];

/// Muon with Nesterov EMA momentum, in fp64.
pub struct Reference {
    pub weight: Vec<f64>,
    momentum: Vec<f64>,
    columns: usize,
}

impl Reference {
    pub fn new(weight: &[f32], columns: usize) -> Self {
        Self {
            weight: widen(weight),
            momentum: vec![0.0; weight.len()],
            columns,
        }
    }

    pub fn step(&mut self, grad: &[f32], lr: f64) {
        let mut input = Vec::new();
        for (momentum, grad) in self.momentum.iter_mut().zip(widen(grad)) {
            *momentum = 0.95 * *momentum + 0.05 * grad;
            input.push(0.05 * grad + 0.95 * *momentum);
        }
        let rows = grad.len() / self.columns;
        let scale = (rows as f64 / self.columns as f64).max(1.0).sqrt();
        let update = newton_schulz(&input, self.columns, &JORDAN);
        self.weight
            .iter_mut()
            .zip(update)
            .for_each(|(w, u)| *w -= lr * scale * u);
    }
}

pub fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f64], tolerance: f64) {
    assert_eq!(actual.len(), expected.len());
    let difference: f64 = widen(actual)
        .iter()
        .zip(expected)
        .map(|(a, e)| (a - e).powi(2))
        .sum();
    let error = (difference / expected.iter().map(|e| e * e).sum::<f64>()).sqrt();
    assert!(error < tolerance, "the relative error is {error}");
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, words: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
    assert!(
        error.message().contains(words),
        "{words:?} is not in: {error}"
    );
}

/// A folder that is removed at the end of the test.
pub struct Scratch(pub PathBuf);

impl Scratch {
    pub fn new(name: &str) -> Self {
        Self(env::temp_dir().join(format!("meshmuon-{}-{name}", process::id())))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

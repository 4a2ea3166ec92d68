//! One program for all the suites, since each program is linked on its own.

#[cfg(feature = "candle")]
mod allocations;
mod buckets;
#[cfg(feature = "candle")]
mod candle;
#[cfg(feature = "candle")]
mod candle_in_place;
mod checkpoints;
mod coverage;
mod cuda;
mod meshes;
mod newer_library;
mod plans;
mod rules;
mod safety;
mod steps;
mod support;

//! What every other room builds on: arrays, ids, statuses, errors, threads and SIMD.

pub(crate) mod batch;
pub(crate) mod dtype;
pub(crate) mod error;
pub(crate) mod id;
pub(crate) mod simd;
pub(crate) mod status;
pub(crate) mod threads;
pub(crate) mod view;

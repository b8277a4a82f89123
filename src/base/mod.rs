//! What every other room builds on: arrays, ids, statuses, errors, threads and SIMD.

#[cfg(feature = "files")]
pub(crate) mod advice;
pub(crate) mod batch;
pub(crate) mod dtype;
pub(crate) mod error;
#[cfg(feature = "files")]
pub(crate) mod fault;
pub(crate) mod id;
#[cfg(feature = "files")]
pub(crate) mod place;
pub(crate) mod simd;
pub(crate) mod status;
#[cfg(feature = "files")]
pub(crate) mod text;
pub(crate) mod threads;
pub(crate) mod view;

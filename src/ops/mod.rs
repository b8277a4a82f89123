//! The operations over tokens, each with its scalar reference, its CPU path and its launcher, and the CUDA driver.

mod backend;
pub mod cuda;
pub(crate) mod divergence;
pub(crate) mod logits;
pub(crate) mod options;
pub(crate) mod probe;
pub(crate) mod score;

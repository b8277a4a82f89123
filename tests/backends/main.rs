//! The parity suite: each test is written once and run on every backend.
//!
//! The `cuda` half needs a driver, so it is ignored by default. `scripts/with-standin` gives it the
//! stand-in, and `scripts/gpu-check` a real GPU.

/// Makes `name::cpu` and `name::cuda` tests of each `fn name(&[Backend])`.
macro_rules! on_each_backend {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            fn cpu() {
                super::$name(&crate::backend::Backend::cpus());
            }

            #[test]
            #[ignore = "needs a CUDA driver: run under scripts/with-standin"]
            fn cuda() {
                super::$name(&crate::backend::Backend::gpus());
            }
        }
    )*};
}

mod arrange;
mod backend;
mod divergence;
mod driver;
mod exact;
mod faults;
mod invariance;
mod large;
mod logits;
mod parity;
mod passes;
mod planted;
mod standin;

//! Scoring data that is already on an NVIDIA GPU, in this crate's buffers or in the caller's.
//!
//! For data on the host, pass [`Device::Cuda`](crate::Device::Cuda) to the usual functions instead.
//! Only a driver is needed: it is loaded when a GPU is first opened. Every call leaves the
//! thread's current CUDA context as it found it.
//!
//! ```
//! use frontier_opd::cuda::Gpu;
//! use frontier_opd::{Batch, DType, OnInvalid, View};
//!
//! match Gpu::open(0) {
//!     Ok(gpu) => {
//!         let stream = gpu.stream()?;
//!         let (student, teacher) = (stream.upload(&[-0.5f32, -2.0])?, stream.upload(&[-1.0f32, -1.0])?);
//!         let view = |memory| View::strided(memory, DType::F32, 1, 2, 2);
//!         let batch = Batch::padded(view(student.memory())?, view(teacher.memory())?)?;
//!         assert_eq!(stream.response_scores(&batch, OnInvalid::Raise)?.disagreement, [-0.25]);
//!     }
//!     Err(absent) => assert!(absent.to_string().starts_with("cuda:0")),
//! }
//! # Ok::<(), frontier_opd::Error>(())
//! ```

pub(crate) mod args;
mod driver;
mod gpu;
mod measure;
mod memory;
mod pool;
pub(crate) mod staging;
mod stream;

pub use gpu::Gpu;
pub use memory::{Buffer, DeviceBatch, DeviceMemory, DeviceView, Resident};
pub use stream::Stream;

pub use super::score::{Launch, Outputs};

/// The SHA-256 of the kernel sources and flags that this build embeds.
pub const KERNEL_STAMP: &str = env!("FRONTIER_OPD_KERNEL_STAMP");

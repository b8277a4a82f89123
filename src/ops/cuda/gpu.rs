//! A device: its context, its kernels and its memory pool.

use std::cell::Cell;
use std::ffi::CString;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::driver::{self, describe};
use super::pool::Pool;
use super::staging::Slot;
use crate::ops::probe::{self, Op, Passed};
use crate::{Error, Result};

/// The driver reads the image in place, and needs it aligned.
#[repr(C, align(16))]
struct Aligned<T: ?Sized>(T);
static IMAGE: &Aligned<[u8]> = &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")));

/// An open GPU. It uses the device's primary context, as PyTorch and candle do, and stays open
/// for the life of the process.
pub struct Gpu {
    ordinal: usize,
    name: String,
    multiprocessors: usize,
    context: sys::CUcontext,
    module: sys::CUmodule,
    /// The entry points that have been launched so far.
    kernels: Mutex<hashbrown::HashMap<String, sys::CUfunction>>,
    /// Pools are optional: a slice of a virtual GPU has none.
    pub(super) pool: Option<Pool>,
    passed: Passed,
    /// Staging buffers that no call is using. Pinning memory takes far longer than a copy.
    pub(super) idle_slots: Mutex<Vec<Slot>>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Gpu {}
// SAFETY: as above, and the driver does its own locking.
unsafe impl Sync for Gpu {}

impl Gpu {
    /// Opens the GPU with this ordinal, or says why it cannot be used.
    ///
    /// The first call scores a small fixed batch, and refuses a GPU that does not give the reference's results.
    /// Each op over logits checks its own kernels in that way when it is first used.
    pub fn open(ordinal: usize) -> Result<&'static Self> {
        let gpu = Self::find_or_load(ordinal)?;
        gpu.trust(Op::Scores)?;
        Ok(gpu)
    }

    /// For the parity suite, which must be able to show what is wrong with a GPU. No later call probes it either.
    #[doc(hidden)]
    pub fn open_without_probe(ordinal: usize) -> Result<&'static Self> {
        let gpu = Self::find_or_load(ordinal)?;
        gpu.passed.waive();
        Ok(gpu)
    }

    /// Refuses this GPU unless it passes the probe of `op`, now or earlier. Call it before launching that op's kernels.
    pub(crate) fn trust(&'static self, op: Op) -> Result<()> {
        thread_local! {
            /// A probe launches its kernels through the same functions that call this one.
            static IS_PROBING: Cell<bool> = const { Cell::new(false) };
        }
        if IS_PROBING.get() {
            return Ok(());
        }
        self.passed.ensure(op, || {
            let _relaxed = RelaxedCapture::enter();
            IS_PROBING.set(true);
            let verdict = probe::check_gpu(op, self);
            IS_PROBING.set(false);
            verdict
        })
    }

    fn find_or_load(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&gpu) = open.iter().find(|gpu| gpu.ordinal == ordinal) {
            return Ok(gpu);
        }
        let gpu = &*Box::leak(Box::new(Self::load(ordinal)?));
        open.push(gpu);
        Ok(gpu)
    }

    fn load(ordinal: usize) -> Result<Self> {
        let absent = |why: String| Error::Device(format!("cuda:{ordinal} is not available: {why}"));
        let failed = |error| absent(describe(error));
        let version = driver::version().map_err(absent)?;
        if version < (12, 0) {
            return Err(absent(format!("the driver supports CUDA {}.{}, and 12.0 is needed", version.0, version.1)));
        }
        result::init().map_err(failed)?;
        let count = result::device::get_count().map_err(failed)?;
        if ordinal >= count as usize {
            return Err(absent(format!("the driver sees {count} GPU{}", if count == 1 { "" } else { "s" })));
        }
        let device = result::device::get(ordinal as i32).map_err(failed)?;
        let name = result::device::get_name(device).map_err(failed)?;
        // SAFETY: `device` came from the driver.
        let attribute = |which| unsafe { result::device::get_attribute(device, which) }.map_err(failed);
        if attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? < 8 {
            return Err(absent(format!("{name} is older than compute capability 8.0 (the A100)")));
        }
        let multiprocessors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let has_pools = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0;
        // SAFETY: `device` came from the driver, and the image is a whole fatbin.
        unsafe {
            let context = result::primary_ctx::retain(device).map_err(failed)?;
            let _current = Current::enter(context).map_err(failed)?;
            let _relaxed = RelaxedCapture::enter();
            Ok(Self {
                ordinal,
                name,
                multiprocessors,
                context,
                module: result::module::load_data(IMAGE.0.as_ptr().cast()).map_err(failed)?,
                kernels: Mutex::default(),
                pool: has_pools.then(|| Pool::new(device)).transpose().map_err(failed)?,
                passed: Passed::none(),
                idle_slots: Mutex::default(),
            })
        }
    }

    /// The driver's name for the device.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its ordinal.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// How many multiprocessors it has.
    pub fn multiprocessors(&self) -> usize {
        self.multiprocessors
    }

    /// The newest CUDA version that the driver supports, as major and minor.
    pub fn driver_version(&self) -> (i32, i32) {
        driver::version().unwrap_or_default()
    }

    /// Whether memory can be allocated and freed in a stream's order, with no wait.
    pub(crate) fn has_pool(&self) -> bool {
        self.pool.is_some()
    }

    /// An entry point of the image. This GPU's context must be current.
    pub(super) fn kernel(&self, name: &str) -> Result<sys::CUfunction, DriverError> {
        let mut kernels = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&kernel) = kernels.get(name) {
            return Ok(kernel);
        }
        // SAFETY: the module is never unloaded.
        let kernel = unsafe { result::module::get_function(self.module, CString::new(name).unwrap_or_default()) }?;
        kernels.insert(name.into(), kernel);
        Ok(kernel)
    }

    /// Runs driver calls in this GPU's context. `doing` completes "failed while ...".
    pub(super) fn call<T>(
        &self,
        doing: impl std::fmt::Display,
        calls: impl FnOnce() -> Result<T, DriverError>,
    ) -> Result<T> {
        Current::enter(self.context).and_then(|_current| calls()).map_err(|error| {
            let what = if error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY { "ran out of memory" } else { "failed" };
            Error::Device(format!("cuda:{} {what} while {doing}: {}", self.ordinal, describe(error)))
        })
    }
}

impl std::fmt::Debug for Gpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "cuda:{} ({})", self.ordinal, self.name)
    }
}

/// Lets this thread allocate and wait although a CUDA graph is being captured, as it may be when a GPU is first used.
/// It holds the thread's own mode, which it puts back when dropped.
struct RelaxedCapture(sys::CUstreamCaptureMode);

impl RelaxedCapture {
    fn enter() -> Self {
        let mut relaxed = Self(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        relaxed.exchange();
        relaxed
    }

    fn exchange(&mut self) {
        // SAFETY: the pointer is to a live mode.
        let _ = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        self.exchange();
    }
}

/// Makes a context current, and puts the thread's own back when dropped.
struct Current(Option<sys::CUcontext>);

impl Current {
    fn enter(context: sys::CUcontext) -> Result<Self, DriverError> {
        let previous = result::ctx::get_current()?.unwrap_or(std::ptr::null_mut());
        if previous == context {
            return Ok(Self(None));
        }
        // SAFETY: `context` is a retained primary context.
        unsafe { result::ctx::set_current(context) }?;
        Ok(Self(Some(previous)))
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        if let Some(previous) = self.0 {
            // SAFETY: `previous` was current on this thread a moment ago, or is null for none.
            let _ = unsafe { result::ctx::set_current(previous) };
        }
    }
}

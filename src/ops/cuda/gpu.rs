//! A device: its context, its kernels and its memory pool.

use std::ffi::CString;
use std::sync::{Mutex, OnceLock, PoisonError};

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::staging::Slot;
use crate::{Error, Result};

/// The driver reads the image in place, and needs it aligned.
#[repr(C, align(16))]
struct Aligned<T: ?Sized>(T);
static IMAGE: &Aligned<[u8]> = &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")));

/// The entry points of kernels/kernels.cu.
const KERNELS: [&str; 12] = [
    "score_f32",
    "score_bf16",
    "score_f16",
    "gaps_f32",
    "gaps_bf16",
    "gaps_f16",
    "score_any",
    "score_finish",
    "logits_f32",
    "logits_bf16",
    "logits_f16",
    "read_plain",
];

/// Freed memory that the pool keeps for the next call. Past this it goes back to the trainer.
const POOL_KEEPS: u64 = 64 << 20;

/// An open GPU. It uses the device's primary context, as PyTorch and candle do, and stays open
/// for the life of the process.
pub struct Gpu {
    ordinal: usize,
    name: String,
    multiprocessors: usize,
    context: sys::CUcontext,
    kernels: Vec<sys::CUfunction>,
    pub(super) pool: sys::CUmemoryPool,
    /// Staging buffers that no call is using. Pinning memory takes far longer than a copy.
    pub(super) idle_slots: Mutex<Vec<Slot>>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Gpu {}
// SAFETY: as above, and the driver does its own locking.
unsafe impl Sync for Gpu {}

impl Gpu {
    /// Opens the GPU with this ordinal, or says why it cannot be used.
    pub fn open(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = open.iter().find(|gpu| gpu.ordinal == ordinal) {
            return Ok(gpu);
        }
        let gpu = Box::leak(Box::new(Self::load(ordinal)?));
        open.push(gpu);
        Ok(gpu)
    }

    fn load(ordinal: usize) -> Result<Self> {
        let absent = |why: String| Error::Device(format!("cuda:{ordinal} is not available: {why}"));
        let failed = |error| absent(describe(error));
        let version = driver_version().ok_or_else(|| absent("no NVIDIA driver (libcuda.so.1) was found".into()))?;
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
        // SAFETY: `device` came from the driver, the image is a whole fatbin, and the properties
        // are valid as zeros once their two enums are set.
        unsafe {
            let context = result::primary_ctx::retain(device).map_err(failed)?;
            let _current = Current::enter(context).map_err(failed)?;
            let module = result::module::load_data(IMAGE.0.as_ptr().cast()).map_err(failed)?;
            let kernel = |name: &&str| result::module::get_function(module, CString::new(*name).unwrap_or_default());
            let kernels = KERNELS.iter().map(kernel).collect::<Result<_, _>>().map_err(failed)?;

            let mut properties = std::mem::MaybeUninit::<sys::CUmemPoolProps>::zeroed();
            let fields = properties.as_mut_ptr();
            (&raw mut (*fields).allocType).write(sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED);
            // The location is two ints in every CUDA version, though cudarc's names for them vary.
            let location = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, device];
            (&raw mut (*fields).location).cast::<[i32; 2]>().write(location);
            let pool = result::mem_pool::create(properties.as_ptr()).map_err(failed)?;
            let (threshold, mut keeps) = (sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, POOL_KEEPS);
            result::mem_pool::set_attribute(pool, threshold, (&raw mut keeps).cast()).map_err(failed)?;
            Ok(Self { ordinal, name, multiprocessors, context, kernels, pool, idle_slots: Mutex::default() })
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
        driver_version().unwrap_or_default()
    }

    pub(super) fn kernel(&self, name: &str) -> sys::CUfunction {
        self.kernels[KERNELS.iter().position(|kernel| *kernel == name).expect("a kernel of the image")]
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

/// `None` if there is no driver, where any cudarc call would panic.
fn driver_version() -> Option<(i32, i32)> {
    static DRIVER: OnceLock<Option<libloading::Library>> = OnceLock::new();
    // SAFETY: loading the driver runs only its own initialisers.
    let load = |name: &str| unsafe { libloading::Library::new(name) }.ok();
    DRIVER.get_or_init(|| ["libcuda.so", "libcuda.so.1", "nvcuda.dll"].into_iter().find_map(load)).as_ref()?;
    let mut version = 0;
    // SAFETY: the pointer is to a live int.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().ok()?;
    Some((version / 1000, version % 1000 / 10))
}

fn describe(error: DriverError) -> String {
    format!("{} ({:?})", error.error_string().unwrap_or_default().to_string_lossy(), error.0)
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

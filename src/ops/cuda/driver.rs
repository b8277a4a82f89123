//! Finds NVIDIA's driver library, for cudarc to load.

use std::sync::OnceLock;

use cudarc::driver::result::DriverError;
use cudarc::driver::sys::{self, CUresult};
use libloading::Library;

/// The newest CUDA version that the driver supports, as major and minor, or why there is no driver.
/// Until this has succeeded, a cudarc call may panic.
pub(super) fn version() -> Result<(i32, i32), String> {
    static DRIVER: OnceLock<Option<Library>> = OnceLock::new();
    DRIVER.get_or_init(find).as_ref().ok_or("no NVIDIA driver (libcuda.so.1) was found")?;
    let mut version = 0;
    // SAFETY: the pointer is to a live int.
    match unsafe { sys::cuDriverGetVersion(&mut version) } {
        CUresult::CUDA_SUCCESS => Ok((version / 1000, version % 1000 / 10)),
        CUresult::CUDA_ERROR_STUB_LIBRARY => Err("the libcuda.so that was found is the CUDA toolkit's stub, which \
             is only for linking: take its folder (usually lib64/stubs) off LD_LIBRARY_PATH, and check that \
             NVIDIA's driver is installed"
            .into()),
        other => Err(format!("the driver does not give its version ({other:?})")),
    }
}

pub(super) fn describe(error: DriverError) -> String {
    format!("{} ({:?})", error.error_string().unwrap_or_default().to_string_lossy(), error.0)
}

fn open(name: &str) -> Option<Library> {
    // SAFETY: loading the driver, or its stub, runs only its own initialisers.
    unsafe { Library::new(name) }.ok()
}

fn find() -> Option<Library> {
    // The stub calls itself libcuda.so.1 too, so that name must be asked for first.
    let driver = ["libcuda.so.1", "libcuda.so", "nvcuda.dll"].into_iter().find_map(open)?;
    #[cfg(all(target_os = "linux", target_pointer_width = "64", target_endian = "little"))]
    alias::bypass_stub(&driver);
    Some(driver)
}

/// cudarc loads `libcuda.so` by that name, and cannot be given another. Where a toolkit's stub has the name, this
/// first loads an empty library that calls itself `libcuda.so` and depends on `libcuda.so.1`. The dynamic loader
/// then gives cudarc that one, and finds every function in the driver.
#[cfg(all(target_os = "linux", target_pointer_width = "64", target_endian = "little"))]
mod alias {
    use std::fs::File;
    use std::io::{Read, Write};
    use std::os::fd::{AsRawFd, FromRawFd};

    use super::{Library, open};

    /// If this fails, cudarc loads the stub, and [`version`](super::version) says so.
    pub fn bypass_stub(driver: &Library) -> Option<()> {
        // SAFETY: only the function's address is taken.
        let identity = |library: &Library| unsafe { library.get::<*const ()>("cuDriverGetVersion") }.ok().map(|f| *f);
        if identity(&open("libcuda.so")?) == identity(driver) {
            return None;
        }
        let mut own_header = [0; 20];
        File::open("/proc/self/exe").ok()?.read_exact(&mut own_header).ok()?;
        // SAFETY: the name ends with a zero, and a new descriptor belongs to nothing else.
        let mut file = unsafe {
            let descriptor = libc::memfd_create(c"libcuda.so".as_ptr(), libc::MFD_CLOEXEC);
            (descriptor >= 0).then(|| File::from_raw_fd(descriptor))?
        };
        file.write_all(&empty_library(u16::from_le_bytes([own_header[18], own_header[19]]))).ok()?;
        let library = open(&format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        // The loader remembers the path, so the descriptor's number must never name another file.
        std::mem::forget((library, file));
        Some(())
    }

    /// An ELF shared object for this `e_machine`, with nothing in it but the two names.
    fn empty_library(machine: u16) -> Vec<u8> {
        const NAMES: &[u8] = b"\0libcuda.so\0libcuda.so.1\0";
        const OWN_NAME: u64 = 1;
        const DRIVER_NAME: u64 = 12;
        // Where each part starts: the header, three segments, seven dynamic entries, the null symbol and the names.
        const SEGMENTS: u64 = 64;
        const DYNAMIC: u64 = SEGMENTS + 3 * 56;
        const SYMBOLS: u64 = DYNAMIC + 7 * 16;
        const STRINGS: u64 = SYMBOLS + 24;
        let end = STRINGS + NAMES.len() as u64;

        let mut bytes = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
        bytes.extend(bytemuck::bytes_of(&[libc::ET_DYN, machine]));
        bytes.extend(libc::EV_CURRENT.to_le_bytes());
        bytes.extend(bytemuck::bytes_of(&[0, SEGMENTS, 0])); // e_entry, e_phoff, e_shoff
        bytes.extend(bytemuck::bytes_of(&[0u16, 0, 64, 56, 3, 0, 0, 0])); // e_flags to e_shstrndx
        for (kind, start, len, alignment) in [
            (libc::PT_LOAD, 0, end, 1 << 16),
            (libc::PT_DYNAMIC, DYNAMIC, SYMBOLS - DYNAMIC, 8),
            (libc::PT_GNU_STACK, 0, 0, 16),
        ] {
            bytes.extend(bytemuck::bytes_of(&[kind, libc::PF_R | libc::PF_W]));
            bytes.extend(bytemuck::bytes_of(&[start, start, start, len, len, alignment]));
        }
        bytes.extend(bytemuck::bytes_of(&[
            [1, DRIVER_NAME],         // DT_NEEDED
            [14, OWN_NAME],           // DT_SONAME
            [5, STRINGS],             // DT_STRTAB
            [10, NAMES.len() as u64], // DT_STRSZ
            [6, SYMBOLS],             // DT_SYMTAB
            [11, 24],                 // DT_SYMENT
            [0, 0],                   // DT_NULL
        ]));
        bytes.resize(STRINGS as usize, 0);
        bytes.extend(NAMES);
        bytes
    }
}

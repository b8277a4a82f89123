//! Where a call runs, and where its results go.

use frontier_opd::cuda::{Buffer, DeviceMemory, Gpu, Stream};
use frontier_opd::{DType, Device, Error, OnInvalid, Options, Result};
use numpy::IntoPyArray;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyTuple;

use crate::array::{Array, Location, dtype_name};
use crate::error::{OrRaise, check_room};

/// The shape and the type of an array that a call returns.
pub type Output<'a> = (&'a [usize], DType);
/// The arrays that a call returns.
pub type Results<'py> = Vec<Bound<'py, PyAny>>;

/// How to run a call, as the package gives it: `_arrays.Route`.
#[derive(FromPyObject)]
pub struct Route<'py>(
    /// `on_invalid`.
    Bound<'py, PyAny>,
    /// `device`.
    PyBackedStr,
    /// The `CUstream` on which arrays on a GPU are ready.
    usize,
    /// `empty(shape, dtype) -> (array, address)` on that GPU. Without it, results go to numpy.
    Option<Bound<'py, PyAny>>,
    /// Whether the host must wait before it lets go of the inputs.
    bool,
);

/// A [`Route`], checked against the arrays.
pub struct Plan<'py> {
    /// For host data; only `on_invalid` bears on GPU data.
    pub options: Options,
    /// For GPU data.
    pub stream: Option<Stream>,
    /// Whether to wait for the GPU, and so to raise for what it found.
    wait: bool,
    empty: Option<Bound<'py, PyAny>>,
}

/// The stream with this handle on `array`'s GPU, if it is on one.
pub fn stream_of(array: &Array, handle: usize) -> Result<Option<Stream>> {
    let Location::Cuda(ordinal) = array.location else { return Ok(None) };
    // SAFETY: the package passes the default stream or the current one of the array's library,
    // which uses the primary context, and the stream is not kept past the call.
    Ok(Some(unsafe { Gpu::open(ordinal)?.borrow_stream(handle) }))
}

/// The `on_invalid` argument.
pub fn parse_on_invalid(value: &Bound<PyAny>) -> Result<OnInvalid> {
    match value.extract() {
        Ok("raise") => Ok(OnInvalid::Raise),
        Ok("skip") => Ok(OnInvalid::Skip),
        _ => Err(Error::Argument(format!("on_invalid is 'raise' or 'skip', not {value:?}"))),
    }
}

fn device_of(array: &Array) -> Device {
    match array.location {
        Location::Cuda(ordinal) => Device::Cuda(ordinal),
        Location::Host | Location::List => Device::Cpu,
    }
}

impl<'py> Route<'py> {
    /// Checks that the options are known, and that `others` are where `first` is.
    pub fn plan<'a>(self, first: &Array, others: impl IntoIterator<Item = &'a Array>) -> Result<Plan<'py>> {
        let Self(on_invalid, device, stream, empty, wait) = self;
        let on_invalid = parse_on_invalid(&on_invalid)?;
        let (device, here): (Device, _) = (device.parse()?, device_of(first));
        if let Some(other) = others.into_iter().find(|a| a.location != Location::List && device_of(a) != here) {
            let places = format!("{} is on {here}, but {} is on {}", first.name, other.name, device_of(other));
            return Err(Error::Argument(format!("{places}: inputs must be on one device")));
        }
        if here != Device::Cpu && device != Device::Auto && device != here {
            return Err(Error::Argument(format!("{} is on {here}, so device={device} cannot read it", first.name)));
        }
        let options = Options { device, on_invalid, ..Options::default() };
        Ok(Plan { options, stream: stream_of(first, stream)?, wait: wait || on_invalid == OnInvalid::Raise, empty })
    }
}

impl<'py> Plan<'py> {
    /// Runs a call where its inputs are.
    ///
    /// `on_host` returns numpy arrays. `on_gpu` queues the work that fills the memory of `outputs`. If its last
    /// argument is true, it also waits, and raises the first fault.
    pub fn run(
        &self,
        py: Python<'py>,
        outputs: &[Output],
        on_host: impl FnOnce() -> PyResult<Results<'py>>,
        on_gpu: impl FnOnce(&Stream, &[DeviceMemory], bool) -> PyResult<()> + Send,
    ) -> PyResult<Results<'py>> {
        if let (Some(stream), Some(empty)) = (&self.stream, &self.empty) {
            let allocated = outputs.iter().map(|&output| allocate(empty, stream, output));
            let (arrays, memories): (Results, Vec<_>) = allocated.collect::<PyResult<_>>()?;
            let wait = self.wait;
            py.detach(|| on_gpu(stream, &memories, wait))?;
            return Ok(arrays);
        }
        outputs.iter().try_for_each(|&(shape, dtype)| check_room(shape.iter().product(), dtype.size()))?;
        let Some(stream) = &self.stream else { return on_host() };
        // The caller's library cannot be asked for memory, so the results come to the host.
        let downloads = py.detach(|| {
            let buffers = outputs.iter().map(|&output| stream.alloc(byte_len(output)));
            let buffers = buffers.collect::<Result<Vec<_>>>().or_raise()?;
            let memories: Vec<_> = buffers.iter().map(Buffer::memory).collect();
            on_gpu(stream, &memories, true)?;
            memories.into_iter().map(|memory| stream.download::<u8>(memory)).collect::<Result<Vec<_>>>().or_raise()
        })?;
        let each = downloads.into_iter().zip(outputs);
        each.map(|(bytes, &output)| shaped(bytes.into_pyarray(py).into_any(), output)).collect()
    }
}

/// A numpy array of bytes, seen as `output`.
pub fn shaped<'py>(bytes: Bound<'py, PyAny>, (shape, dtype): Output) -> PyResult<Bound<'py, PyAny>> {
    bytes.call_method1("view", (dtype_name(dtype),))?.call_method1("reshape", (shape,))
}

fn byte_len((shape, dtype): Output) -> usize {
    shape.iter().product::<usize>() * dtype.size()
}

/// A new array from the caller's `empty`, and its memory.
fn allocate<'py>(
    empty: &Bound<'py, PyAny>,
    stream: &Stream,
    output @ (shape, dtype): Output,
) -> PyResult<(Bound<'py, PyAny>, DeviceMemory<'py>)> {
    let (array, address) = empty.call1((PyTuple::new(empty.py(), shape)?, dtype_name(dtype)))?.extract()?;
    // SAFETY: `empty` allocated this much on the stream's GPU, to be freed in the stream's order.
    Ok((array, unsafe { DeviceMemory::from_raw(stream.gpu().ordinal(), address, byte_len(output)) }))
}

//! The arrays of a safetensors file.

use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::array::{Array, Elements};
use crate::base::text::{counted, excerpt};
use crate::formats::storage::{Storage, read_error};
use crate::{DType, Place, Result};

/// The most bytes in a safetensors header.
pub const MAX_HEADER_BYTES: usize = 16 << 20;

/// A file is the header's length in eight bytes, the header, and the arrays' data.
pub(super) fn arrays(file: &str, storage: &Storage) -> Result<Vec<Array>> {
    let refuse = |cause: String| Place::whole(file).error(cause);
    let failed = |source| read_error(file, source);
    let size = storage.len();
    if size < 8 {
        return Err(refuse(format!("{} cannot be a safetensors file: is it cut short?", counted(size, "byte"))));
    }
    let header_bytes: u64 = bytemuck::pod_read_unaligned(&storage.read(0, 8).map_err(failed)?);
    let claim = format!("the safetensors header claims {}", counted(header_bytes, "byte"));
    if header_bytes > MAX_HEADER_BYTES as u64 {
        return Err(refuse(format!("{claim}, over the limit of {} MiB", MAX_HEADER_BYTES >> 20)));
    }
    let data_start = 8 + header_bytes;
    if data_start > size {
        return Err(refuse(format!("{claim}, but the file has {size}: is it cut short?")));
    }
    // Reading the header as `Metadata` checks its offsets against its shapes.
    let metadata: Metadata = serde_json::from_slice(&storage.read(8, header_bytes as usize).map_err(failed)?)
        .map_err(|error| refuse(format!("bad safetensors header: {}", excerpt(&error.to_string()))))?;
    if metadata.data_len() as u64 != size - data_start {
        let (claimed, found) = (counted(metadata.data_len(), "byte"), counted(size - data_start, "byte"));
        let cause = format!("the header describes {claimed} of data, but {found} follow it: is the file cut short?");
        return Err(refuse(cause));
    }
    let mut arrays = Vec::new();
    for (name, info) in metadata.tensors() {
        let (start, end) = info.data_offsets;
        let storage = storage.part(data_start + start as u64, (end - start) as u64).map_err(failed)?;
        arrays.push(Array { name, elements: elements(info.dtype), shape: info.shape.clone(), storage });
    }
    arrays.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(arrays)
}

fn elements(dtype: Dtype) -> Elements {
    Elements::Numbers(match dtype {
        Dtype::BOOL => DType::Bool,
        Dtype::U8 => DType::U8,
        Dtype::I8 => DType::I8,
        Dtype::U16 => DType::U16,
        Dtype::I16 => DType::I16,
        Dtype::U32 => DType::U32,
        Dtype::I32 => DType::I32,
        Dtype::U64 => DType::U64,
        Dtype::I64 => DType::I64,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::BF16,
        Dtype::F32 => DType::F32,
        Dtype::F64 => DType::F64,
        other => return Elements::Unreadable(format!("has the unsupported type {other}")),
    })
}

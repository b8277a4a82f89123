//! One named array, and its elements as Arrow holds them.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::{ArrayRef, ArrowPrimitiveType, FixedSizeBinaryArray, LargeStringArray, PrimitiveArray, types};
use arrow_buffer::Buffer;
use arrow_schema::Field;
use bytes::Bytes;

use crate::base::text::excerpt;
use crate::formats::storage::Storage;
use crate::formats::table::{BFLOAT16_TYPE, BYTE_FLAG_TYPE, extension_field, unread};
use crate::{DType, Error, Result};

/// A named array for [`Input::arrays`](crate::io::Input::arrays).
#[derive(Clone)]
pub struct Array {
    pub(super) name: String,
    pub(super) elements: Elements,
    pub(super) shape: Vec<usize>,
    /// Row-major and little-endian, and as many bytes as the shape needs.
    pub(super) storage: Storage,
}

#[derive(Clone)]
pub(super) enum Elements {
    Numbers(DType),
    /// NumPy's text of a fixed number of bytes, padded with zeros.
    Text {
        bytes: usize,
        is_utf32: bool,
    },
    /// Why the array cannot be read. That is an error only if it is needed.
    Unreadable(String),
}

impl Array {
    /// An array whose `bytes` are its elements in row-major order, at any alignment. They are not copied.
    pub fn new(
        name: &str,
        dtype: DType,
        shape: Vec<usize>,
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Self> {
        let bytes = Bytes::from_owner(bytes);
        if shape.iter().try_fold(dtype.size(), |size, &length| size.checked_mul(length)) != Some(bytes.len()) {
            return Err(Error::Shape(format!("{} bytes do not make a {dtype} array of shape {shape:?}", bytes.len())));
        }
        Ok(Self { name: name.into(), elements: Elements::Numbers(dtype), shape, storage: Storage::Memory(bytes) })
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.storage.len()
    }

    /// A sentence about this array.
    pub(super) fn says(&self, what: impl std::fmt::Display) -> String {
        format!("the array {} {what}", excerpt(&self.name))
    }

    pub(super) fn count(&self) -> usize {
        if self.shape.contains(&0) { 0 } else { self.shape.iter().product() }
    }

    pub(super) fn dtype(&self) -> Result<DType, String> {
        match &self.elements {
            Elements::Numbers(dtype) => Ok(*dtype),
            Elements::Text { .. } => Err(self.says("holds text, not numbers")),
            Elements::Unreadable(why) => Err(self.says(why)),
        }
    }

    /// Some consecutive elements, whatever the shape.
    pub(super) fn read(&self, elements: Range<usize>) -> io::Result<(Field, ArrayRef)> {
        let read = |size: usize| self.storage.read((elements.start * size) as u64, elements.len() * size);
        let unreadable = |why: &str| Ok(unread(&self.name, elements.len(), &self.says(why)));
        let (array, extension): (ArrayRef, _) = match self.elements {
            Elements::Numbers(dtype) => numbers(dtype, read(dtype.size())?.into()),
            Elements::Text { bytes, is_utf32 } => {
                match read(bytes)?.chunks(bytes).map(|element| text(element, is_utf32)).collect::<Option<Vec<_>>>() {
                    Some(texts) => (Arc::new(LargeStringArray::from(texts)), None),
                    None => return unreadable("holds text that is not Unicode"),
                }
            }
            Elements::Unreadable(ref why) => return unreadable(why),
        };
        let data_type = array.data_type().clone();
        let field = match extension {
            Some(extension) => extension_field(&self.name, data_type, extension),
            None => Field::new(&self.name, data_type, true),
        };
        Ok((field, array))
    }
}

/// The numbers in `bytes` as an array, with the name of its extension type if it needs one.
fn numbers(dtype: DType, bytes: Buffer) -> (ArrayRef, Option<&'static str>) {
    fn plain<T: ArrowPrimitiveType>(bytes: Buffer) -> ArrayRef {
        // Arrow needs its elements aligned, and a caller's may not be.
        let is_aligned = bytes.as_ptr().cast::<T::Native>().is_aligned();
        let aligned = if is_aligned { bytes } else { Buffer::from_slice_ref(bytes.as_slice()) };
        Arc::new(PrimitiveArray::<T>::new(aligned.into(), None))
    }
    let array = match dtype {
        DType::Bool => return (plain::<types::Int8Type>(bytes), Some(BYTE_FLAG_TYPE)),
        DType::BF16 => return (Arc::new(FixedSizeBinaryArray::new(2, bytes, None)), Some(BFLOAT16_TYPE)),
        DType::U8 => plain::<types::UInt8Type>(bytes),
        DType::I8 => plain::<types::Int8Type>(bytes),
        DType::U16 => plain::<types::UInt16Type>(bytes),
        DType::I16 => plain::<types::Int16Type>(bytes),
        DType::U32 => plain::<types::UInt32Type>(bytes),
        DType::I32 => plain::<types::Int32Type>(bytes),
        DType::U64 => plain::<types::UInt64Type>(bytes),
        DType::I64 => plain::<types::Int64Type>(bytes),
        DType::F16 => plain::<types::Float16Type>(bytes),
        DType::F32 => plain::<types::Float32Type>(bytes),
        DType::F64 => plain::<types::Float64Type>(bytes),
    };
    (array, None)
}

fn text(element: &[u8], is_utf32: bool) -> Option<String> {
    let mut text: String = if is_utf32 {
        element.as_chunks().0.iter().map(|&unit| char::from_u32(u32::from_le_bytes(unit))).collect::<Option<_>>()?
    } else {
        String::from_utf8(element.to_vec()).ok()?
    };
    text.truncate(text.trim_end_matches('\0').len());
    Some(text)
}

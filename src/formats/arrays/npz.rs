//! NumPy's .npz: a zip file of .npy arrays.

use std::io::{BufReader, Read};

use super::array::{Array, Elements};
use super::parts::{may_mark_padding, must_be_read};
use crate::base::text::{counted, excerpt};
use crate::formats::pickle::pickle_advice;
use crate::formats::storage::{Storage, damaged, read_error};
use crate::records::Rules;
use crate::{DType, Place, Result};

/// NumPy's own limit, by default.
const MAX_NPY_HEADER: usize = 10_000;

/// Lists every array, and unpacks those that the rules may look at, which checks their checksums.
pub(super) fn arrays(file: &str, storage: &Storage, rules: &Rules) -> Result<Vec<Array>> {
    let refuse = |cause: String| Place::whole(file).error(cause);
    let failed = |source| read_error(file, source);
    let mut archive = zip::ZipArchive::new(BufReader::new(storage.reader())).map_err(|error| damaged(file, error))?;
    let (mut arrays, mut packed) = (Vec::new(), 0u64);
    for index in 0..archive.len() {
        let mut member = archive.by_index(index).map_err(|error| damaged(file, error))?;
        let path = String::from_utf8_lossy(member.name_raw()).into_owned();
        if path.ends_with("data.pkl") {
            return Err(refuse(pickle_advice(file)));
        }
        let Some(name) = path.strip_suffix(".npy") else { continue };
        // Members that share their bytes would unpack to any size.
        packed = packed.saturating_add(member.compressed_size());
        if packed > storage.len() {
            return Err(refuse("the npz file's arrays claim more bytes than it has".into()));
        }
        let (elements, nothing) =
            (Elements::Unreadable("was not unpacked".into()), Storage::Memory(Default::default()));
        let mut array = Array { name: name.into(), elements, shape: Vec::new(), storage: nothing };
        let is_needed = must_be_read(name, rules);
        if is_needed || may_mark_padding(name, rules) {
            let header = header(&mut member).map_err(failed)?;
            let layout = parse(&header, &mut array).map_err(|cause| refuse(array.says(cause)))?;
            // A mask has two axes at most. An array with more, such as images, can be far larger than the log-probs.
            if !is_needed && array.shape.iter().filter(|&&length| length > 1).count() > 2 {
                array.elements = Elements::Unreadable("was not unpacked".into());
            } else if let Some(layout) = layout {
                let data = Storage::spool(file, member.take(layout.bytes as u64 + 1))?;
                if data.len() != layout.bytes as u64 {
                    let needed = counted(layout.bytes, "byte");
                    return Err(refuse(array.says(format_args!("does not hold the {needed} that its shape needs"))));
                }
                array.storage = layout.normalise(data, &array.shape).map_err(failed)?;
            }
        }
        arrays.push(array);
    }
    if arrays.is_empty() {
        return Err(refuse("this zip file holds no NumPy arrays: unpack it first".into()));
    }
    arrays.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(arrays)
}

fn header(member: &mut impl Read) -> std::io::Result<String> {
    let (mut magic, mut length) = ([0; 8], [0; 4]);
    member.read_exact(&mut magic)?;
    let [0x93, b'N', b'U', b'M', b'P', b'Y', version @ 1..=3, _] = magic else {
        return Err(std::io::Error::other("an array does not start as .npy files do"));
    };
    member.read_exact(&mut length[..if version == 1 { 2 } else { 4 }])?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_NPY_HEADER {
        let cause = format!("an array's header claims {length} bytes, over the limit of {MAX_NPY_HEADER}");
        return Err(std::io::Error::other(cause));
    }
    let mut header = vec![0; length];
    member.read_exact(&mut header)?;
    Ok(String::from_utf8_lossy(&header).replace(' ', ""))
}

struct Layout {
    bytes: usize,
    element: usize,
    /// The size of the units whose bytes are in big-endian order.
    swap: Option<usize>,
    fortran_order: bool,
}

/// Sets the array's elements and shape from `{'descr':'<f4','fortran_order':False,'shape':(2,3),}`.
/// An array of a type that is not read has no layout.
fn parse(header: &str, array: &mut Array) -> Result<Option<Layout>, String> {
    let between = |start: &str, end: char| Some(header.split_once(start)?.1.split_once(end)?.0);
    let bad = || format!("has a bad header, {}", excerpt(header.trim()));
    let shape = between("'shape':(", ')').ok_or_else(bad)?.split_terminator(',');
    array.shape = shape.map(str::parse).collect::<Result<_, _>>().map_err(|_| bad())?;
    let descr = between("'descr':'", '\'').unwrap_or("|V");
    let (order, code) = descr.split_at_checked(1).ok_or_else(bad)?;
    let width = |letter| code.strip_prefix(letter)?.parse::<usize>().ok().filter(|width| (1..1 << 28).contains(width));
    let codes = ["b1", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"];
    let dtypes = {
        use DType::*;
        [Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, F32, F64]
    };
    let (element, unit);
    (array.elements, element, unit) = match (codes.iter().position(|known| *known == code), width('U'), width('S')) {
        (Some(index), ..) => (Elements::Numbers(dtypes[index]), dtypes[index].size(), dtypes[index].size()),
        (_, Some(width), _) => (Elements::Text { bytes: 4 * width, is_utf32: true }, 4 * width, 4),
        (.., Some(width)) => (Elements::Text { bytes: width, is_utf32: false }, width, 1),
        _ => {
            array.elements = Elements::Unreadable(match code {
                "O" => "holds pickled objects, which are never loaded. Save text with .astype(str), and rows of \
                    unequal length padded with a mask, or end to end with offsets"
                    .into(),
                _ => format!("has the unsupported type {}", excerpt(descr)),
            });
            return Ok(None);
        }
    };
    let bytes = array.shape.iter().try_fold(element, |bytes, &length| bytes.checked_mul(length));
    Ok(Some(Layout {
        bytes: bytes
            .filter(|&bytes| bytes < usize::MAX)
            .ok_or_else(|| format!("claims the shape {:?}", array.shape))?,
        element,
        swap: (order == ">").then_some(unit),
        fortran_order: match () {
            () if header.contains("'fortran_order':False") => false,
            () if header.contains("'fortran_order':True") => true,
            () => return Err(bad()),
        },
    }))
}

impl Layout {
    /// Makes the data row-major and little-endian. NumPy saves a transposed array column by column.
    fn normalise(&self, data: Storage, shape: &[usize]) -> std::io::Result<Storage> {
        if !self.fortran_order && self.swap.is_none() {
            return Ok(data);
        }
        let data = data.read(0, self.bytes)?;
        let mut out = data.to_vec();
        let axes: Vec<usize> = shape.iter().copied().filter(|&length| length > 1).collect();
        if self.fortran_order {
            for (mut index, element) in out.chunks_exact_mut(self.element).enumerate() {
                let mut source = 0;
                for length in axes.iter().rev() {
                    (source, index) = (source * length + index % length, index / length);
                }
                element.copy_from_slice(&data[source * self.element..][..self.element]);
            }
        }
        if let Some(unit) = self.swap {
            out.chunks_exact_mut(unit).for_each(<[u8]>::reverse);
        }
        Ok(Storage::Memory(out.into()))
    }
}

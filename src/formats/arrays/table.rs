//! A set of named arrays, read as a table with a row for each response.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::StructArray;

use super::array::Array;
use super::layout::{Layout, token_shape};
use super::meta::{self, Meta};
use super::parts::{NamedArray, share_out};
use crate::formats::block::{Block, Blocks};
use crate::formats::storage::read_error;
use crate::formats::table::visit_rows;
use crate::records::{Field, FieldName, Role, Rules};
use crate::{Error, Place, Result};

pub(super) fn blocks<'a>(
    name: &Arc<str>,
    arrays: Vec<Array>,
    mut meta: Option<Meta>,
    rules: &'a Rules,
    block_tokens: usize,
) -> Result<Blocks<'a>> {
    if rules.demands.role == Role::Trials {
        return Err(Place::whole(name).error("an array file cannot hold trials, and trials come last"));
    }
    let table = Arc::new(Table::new(name, &arrays, rules)?);
    if let Some(meta) = meta.as_mut().filter(|_| table.layout.responses == 0) {
        meta.take(0..0, name, 0)?;
    }
    let mut next = 0;
    Ok(Box::new(std::iter::from_fn(move || {
        let rows = table.layout.stretch(next, block_tokens)?;
        next = rows.end;
        let described = meta.as_mut().map(|meta| meta.take(rows.clone(), &table.name, table.layout.responses));
        let table = table.clone();
        Some(described.transpose().map(|described| -> Block {
            Box::new(move |visit| {
                let columns = table.columns(&rows).map_err(|source| read_error(&table.name, source))?;
                match described {
                    Some(described) => return meta::visit_all(&table.name, &columns, rows, &described, rules, visit),
                    None => visit_rows(&table.name, rows.start, &columns, 0..rows.len(), rules, visit),
                }
                Ok(())
            })
        }))
    })))
}

struct Table {
    name: Arc<str>,
    layout: Layout,
    parts: Vec<NamedArray>,
}

impl Table {
    fn new(name: &Arc<str>, arrays: &[Array], rules: &Rules) -> Result<Self> {
        let (fields, place) = (rules.fields, Place::whole(name));
        let find = |field| arrays.iter().find(|array| !fields.is_waived(field) && array.name == fields.source(field));
        let missing = |field| -> Error {
            let present =
                arrays.iter().map(|array| FieldName { name: array.name.clone(), is_null: false, is_list: true });
            rules.missing_among(field, present.collect(), &place).into()
        };
        let student = find(Field::Student).ok_or_else(|| missing(Field::Student))?;
        let teacher = find(Field::Teacher).ok_or_else(|| missing(Field::Teacher))?;
        let offsets = find(Field::Offsets);
        if offsets.is_none() && fields.is_renamed(Field::Offsets) {
            return Err(missing(Field::Offsets));
        }
        check_token_arrays([student, teacher], find(Field::Mask)).map_err(|cause| place.error(cause))?;
        let layout = Layout::find(student, find(Field::Lengths), offsets).map_err(|cause| place.error(cause))?;

        let others = arrays.iter().filter(|array| offsets.is_none_or(|offsets| offsets.name != array.name));
        let parts = share_out(others.collect(), student, &layout, rules);
        Ok(Self { name: name.clone(), layout, parts })
    }

    fn columns(&self, rows: &Range<usize>) -> std::io::Result<StructArray> {
        let (fields, arrays): (Vec<_>, Vec<_>) =
            self.parts.iter().map(|part| part.column(rows)).collect::<std::io::Result<_>>()?;
        StructArray::try_new_with_length(fields.into(), arrays, None, rows.len()).map_err(std::io::Error::other)
    }
}

fn check_token_arrays(sides @ [student, _]: [&Array; 2], mask: Option<&Array>) -> Result<(), String> {
    for side in sides {
        let dtype = side.dtype()?;
        if !dtype.is_float() {
            return Err(side.says(format_args!("must hold f16, bf16, f32 or f64, not {dtype}")));
        }
    }
    for array in sides.into_iter().chain(mask) {
        array.dtype()?;
        if token_shape(array) != token_shape(student) {
            let Array { name, shape, .. } = student;
            return Err(array.says(format_args!("has the shape {:?}, but {name:?} has {shape:?}", array.shape)));
        }
    }
    Ok(())
}

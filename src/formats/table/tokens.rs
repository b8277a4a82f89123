//! Lists with an entry for each token. The usual ones are lent where they lie, and the rest are read entry by entry.

use std::ops::Range;

use arrow_array::BooleanArray;
use arrow_array::cast::AsArray;
use arrow_schema::DataType;

use super::cell::{Cell, Column, Content, List, item_field, value_of};
use super::path::{follow, unencoded};
use crate::records::{Decoded, NotTokens, Numbers};
use crate::{DType, MAX_TOKENS, View};

/// One row's list of tokens.
pub(super) struct Tokens<'a, 'p> {
    /// The list's own cell.
    pub cell: Cell<'a>,
    list: List<'a>,
    /// The way from each item to its entry, where the items are objects.
    within_items: &'p [usize],
}

impl<'a, 'p> Tokens<'a, 'p> {
    /// `None` if `cell` holds no list.
    #[inline]
    pub fn of(cell: Cell<'a>, within_items: &'p [usize]) -> Option<Self> {
        let Some(list) = cell.list() else { return Self::of(tensor_data(cell)?, within_items) };
        // A batch of one, `[[a, b]]`.
        if list.range.len() == 1 && within_items.is_empty() && item_field(unencoded(list.items.data_type)).is_some() {
            let inner = list.items.cell(list.range.start).and_then(|inner| Self::of(inner, within_items));
            return inner.or(Some(Self { cell, list, within_items }));
        }
        Some(Self { cell, list, within_items })
    }

    /// Each token's entry, with `None` for one that is null or absent. `name` is the list's, for a message.
    pub fn entries(&self, name: &str) -> Decoded<impl Iterator<Item = Decoded<Option<Cell<'a>>>>> {
        if self.list.range.len() > MAX_TOKENS {
            return Err(NotTokens::TooMany.cause(name));
        }
        Ok(self.list.cells().map(move |item| {
            let entry = follow(item, self.within_items).flatten();
            // A column, `[[a], [b]]`.
            match entry.and_then(Cell::list) {
                Some(inner) if inner.range.len() == 1 => Ok(inner.items.cell(inner.range.start)),
                Some(_) => Err(NotTokens::SeveralLists.cause(name)),
                None => Ok(entry),
            }
        }))
    }

    /// The entries as log-probs or ids.
    #[inline]
    pub fn numbers(&self, name: &str) -> Decoded<Numbers<'a>> {
        match self.stored() {
            Some(stored) if stored.view().dtype != DType::Bool => Ok(stored),
            _ => self.numbers_one_by_one(name),
        }
    }

    /// The entries of a list that no rule has a name for, with flags as 0 and 1.
    pub fn any_numbers(&self) -> Option<Numbers<'a>> {
        match self.list.items.data_type {
            DataType::Boolean => self.mask("").ok(),
            _ => self.stored().or_else(|| self.numbers("").ok()),
        }
    }

    #[cold]
    fn numbers_one_by_one(&self, name: &str) -> Decoded<Numbers<'a>> {
        let (mut values, mut junk) = (Vec::new(), Vec::new());
        for (entry, token) in self.entries(name)?.zip(0..) {
            let entry = entry?;
            let number = match entry.map(Cell::content).transpose()? {
                Some(Content::Number(dtype, bytes)) if dtype != DType::Bool => Some(dtype.number(bytes)),
                _ => value_of(entry)?.as_token_number(),
            };
            junk.extend(number.is_none().then_some(token));
            values.push(number.unwrap_or(f64::NAN));
        }
        Ok(Numbers::Parsed { values: values.into(), junk: junk.into() })
    }

    /// The entries as a mask.
    #[inline]
    pub fn mask(&self, name: &str) -> Decoded<Numbers<'a>> {
        let flags = || Some(unpacked(self.plain_column()?.array.as_boolean_opt()?, &self.list.range));
        if let Some(mask) = self.stored().or_else(flags) {
            return Ok(mask);
        }
        let entries = self.entries(name)?.map(|entry| Ok(value_of(entry?)?.as_mask_entry()));
        Ok(Numbers::Mask(entries.collect::<Decoded<Vec<u8>>>()?.into()))
    }

    /// The column of which the entries are a range, if there is one and none of them is null.
    #[inline]
    fn plain_column(&self) -> Option<Column<'a>> {
        let without_nulls = |column: Column<'a>| (!column.has_null(&self.list.range)).then_some(column);
        let mut column = without_nulls(self.list.items)?;
        for &step in self.within_items {
            column = without_nulls(Column::member(column.array.as_struct_opt()?, step))?;
        }
        Some(column)
    }

    #[inline]
    fn stored(&self) -> Option<Numbers<'a>> {
        let (dtype, bytes) = self.plain_column()?.numbers()?;
        Some(stored(dtype, bytes, &self.list.range))
    }
}

/// Some of the numbers in `bytes`, where they lie.
#[inline]
pub(super) fn stored<'a>(dtype: DType, bytes: &'a [u8], range: &Range<usize>) -> Numbers<'a> {
    Numbers::Stored(View::row(&bytes[range.start * dtype.size()..range.end * dtype.size()], dtype))
}

/// Some flags as a mask. Arrow keeps a flag in a bit, and the scorer needs a byte.
pub(super) fn unpacked(flags: &BooleanArray, range: &Range<usize>) -> Numbers<'static> {
    /// The eight flags that each byte stands for.
    static FLAGS_OF_BYTE: [[u8; 8]; 256] = {
        let (mut table, mut bit) = ([[0; 8]; 256], 0);
        while bit < 8 * 256 {
            table[bit / 8][bit % 8] = ((bit / 8) >> (bit % 8)) as u8 & 1;
            bit += 1;
        }
        table
    };
    let words = flags.values().inner().bit_chunks(flags.values().offset() + range.start, range.len());
    let mut mask = Vec::with_capacity(range.len() + u64::BITS as usize);
    for word in words.iter_padded() {
        mask.extend_from_slice(word.to_le_bytes().map(|byte| FLAGS_OF_BYTE[usize::from(byte)]).as_flattened());
    }
    mask.truncate(range.len());
    Numbers::Mask(mask.into())
}

/// The values of a tensor whose shape varies by row, which Arrow and Ray store as a struct of `data` and `shape`.
fn tensor_data(cell: Cell) -> Option<Cell> {
    let DataType::Struct(members) = cell.column.data_type else { return None };
    let is_tensor = members.iter().map(|member| member.name()).eq(["data", "shape"]);
    is_tensor.then(|| Column::member(cell.column.array.as_struct(), 0).cell(cell.index))?
}

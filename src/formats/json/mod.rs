//! JSON Lines and JSON arrays, with Python's bare `NaN` and `Infinity`.

mod cursor;
mod decimal;
mod lists;
mod object;
mod split;
mod values;

use std::ops::ControlFlow;

pub use cursor::MAX_NESTING;
pub(super) use cursor::{Cursor, utf8};
pub(super) use lists::{entry, numbers};
pub(super) use object::{Object, records};
pub use split::MAX_RECORD_BYTES;
pub(super) use split::Splitter;
pub(crate) use values::{field, members, value};
pub(super) use values::{items, texts, validated};

use super::block::{Block, Blocks, Visit};
use crate::Place;
use crate::records::{Decoded, Rules};

pub(super) fn blocks<'a>(text: Splitter, rules: &'a Rules) -> Blocks<'a> {
    let name = text.name.clone();
    Box::new(text.map(move |pieces| {
        let (pieces, name) = (pieces?, name.clone());
        let block: Block = Box::new(move |visit| {
            let (mut place, mut lists) = (Place::whole(&name), lists::TokenLists::default());
            for (range, at) in pieces.ranges {
                place.at = at;
                let flow = visit_piece(&pieces.text[range], &place, rules, &mut lists, visit);
                if flow.unwrap_or_else(|cause| visit(&place, Err(cause))).is_break() {
                    break;
                }
            }
            Ok(())
        });
        Ok(block)
    }))
}

/// Visits the records of one line, or one object. `lists` is memory that they all reuse.
fn visit_piece(
    piece: &[u8],
    place: &Place,
    rules: &Rules,
    lists: &mut lists::TokenLists,
    visit: Visit,
) -> Decoded<ControlFlow<()>> {
    let cursor = &mut Cursor::new(utf8(piece)?);
    while cursor.next_record() {
        let object = Object::read(cursor, rules, std::mem::take(lists))?;
        if visit(place, Ok(&object)).is_break() {
            return Ok(ControlFlow::Break(()));
        }
        *lists = object.lists;
    }
    Ok(ControlFlow::Continue(()))
}

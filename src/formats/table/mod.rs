//! Rows of Arrow's arrays as records. Parquet, Arrow and the array files are all read through here.

mod cell;
mod json;
mod path;
mod plain;
mod row;
mod text;
mod tokens;

pub(super) use cell::{BFLOAT16_TYPE, BYTE_FLAG_TYPE, JSON_TYPE, extension_field, unread};
pub(super) use path::Paths;
pub(super) use row::{Row, visit_rows};

/// The most rows in a block.
const BLOCK_ROWS: usize = 4096;

/// How many rows make a block of about `block_tokens`, in a table that has this many `tokens` and `rows`.
pub(super) fn rows_in_block(block_tokens: usize, tokens: usize, rows: usize) -> usize {
    let row_tokens = tokens / rows.max(1);
    (block_tokens / row_tokens.max(1)).clamp(1, BLOCK_ROWS)
}

//! What every format decodes to: blocks of consecutive records.

use std::ops::ControlFlow;

use crate::records::{Decoded, Record};
use crate::{Place, Result};

/// Is given each record in turn, or the reason why it cannot be decoded.
pub(crate) type Visit<'v> = &'v mut dyn FnMut(&Place, Decoded<&dyn Record>) -> ControlFlow<()>;
/// Decodes some consecutive records.
pub(crate) type Block<'a> = Box<dyn FnOnce(Visit) -> Result<()> + Send + 'a>;
pub(crate) type Blocks<'a> = Box<dyn Iterator<Item = Result<Block<'a>>> + Send + 'a>;

//! Reading a dataset in blocks on many machines, and bringing the results together for the guard and for selection.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::scan::Scan;
use super::{AsInput, Input, ReadOptions};
use crate::checks::{Evidence, Response};
use crate::records::{Extent, Labels, Role, TokenIds};
use crate::{Error, Place, Result, Status};

/// Scores one block of a larger dataset, which may be empty. Places name responses by their ids.
///
/// The guard's evidence is gathered whatever `options.needs` is, but a block is too little to judge: pass the
/// responses of many to [`Table::new`](super::Table::new).
pub fn score_block(block: &impl AsInput, options: &ReadOptions) -> Result<Vec<Response>> {
    let mut scan = Scan::new(options, Role::Rollouts);
    (scan.evidence, scan.demands.compare_ids) = (true, true);
    read_block(block.to_input(), scan)
}

/// Like [`score_block`], but reads only labels. The block needs no log-probs, and the responses have no scores.
pub fn label_block(block: &impl AsInput, options: &ReadOptions) -> Result<Vec<Response>> {
    let mut scan = Scan::new(options, Role::Rollouts);
    scan.demands.labels_only = true;
    read_block(block.to_input(), scan)
}

fn read_block(block: Input, scan: Scan) -> Result<Vec<Response>> {
    let mut responses = Vec::new();
    Scan { place_by_ids: true, ..scan }.strictly(&[block], |chunk| {
        responses.extend(chunk.responses);
        Ok(())
    })?;
    Ok(responses)
}

/// A response on its way between processes. Scores travel as their bits, since JSON has no NaN.
#[derive(Serialize, Deserialize)]
struct Shipped(Place, Labels, u32, [u64; 2], u8, Extent, TokenIds, Evidence);

/// Writes all but what [`Keep`](super::Keep) adds, in a form that only the same version of this crate reads.
impl Serialize for Response {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { place, labels, tokens, disagreement, agreement, status, extent, token_ids, evidence, .. } =
            self.clone();
        let scores = [disagreement, agreement].map(f64::to_bits);
        Shipped(place, labels, tokens, scores, status as u8, extent, token_ids, evidence).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Response {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Shipped(place, labels, tokens, scores, status, extent, token_ids, evidence) =
            Shipped::deserialize(deserializer)?;
        let [disagreement, agreement] = scores.map(f64::from_bits);
        let status: Status = bytemuck::checked::try_cast(status).map_err(serde::de::Error::custom)?;
        Ok(Self { place, labels, tokens, disagreement, agreement, status, extent, token_ids, evidence, kept: None })
    }
}

impl Response {
    /// All but what [`Keep`](super::Keep) adds, for [`Response::from_bytes`] in the same version of this crate.
    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a response has only text for keys")
    }

    /// The response that [`Response::to_bytes`] was called on.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let foreign = |_| Error::Argument("these bytes are not a response that this version has scored".into());
        serde_json::from_slice(bytes).map_err(foreign)
    }
}

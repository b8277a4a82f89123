//! One block's records, from the rules to their scores.

use super::scan::Scan;
use crate::base::batch::Span;
use crate::base::place::At;
use crate::base::text::excerpt;
use crate::checks::{Evidence, Response, TrialRecord, Values};
use crate::ops::score::{changed, reference};
use crate::records::{Judged, Labels, Name, Needs, Packed, Reader, Role};
use crate::{Cause, Error, Fault, Gaps, HostBatch, OnInvalid, Options, Place, Result, Setting, Status};
use crate::{response_scores, token_gaps};

/// What one block holds. A record that could not be read is only among the faults.
#[derive(Default)]
pub(super) struct Chunk {
    pub responses: Vec<Response>,
    pub trials: Vec<TrialRecord>,
    pub faults: Vec<Fault>,
    /// The first id that could not be read and was left out, which is no fault where only scores are needed.
    pub unread_id: Option<Box<Fault>>,
}

impl Chunk {
    /// Adds one record, not yet scored, and appends its tokens to `packed`.
    pub fn add(&mut self, reader: Reader, scan: &Scan, packed: &mut Packed) -> Judged<()> {
        let place = if scan.place_by_ids { by_ids(reader) } else { None };
        let reader = Reader { place: place.as_ref().unwrap_or(reader.place), ..reader };
        if scan.demands.role == Role::Trials {
            self.trials.push(reader.trial(|reader| unscored(reader, scan, packed))?);
            return Ok(());
        }
        reader.check_names()?;
        let mut response = unscored(reader, scan, packed)?;
        let fault;
        (response.labels, fault) = reader.labels();
        if scan.demands.needs == Needs::Scores {
            self.unread_id = self.unread_id.take().or(fault);
        } else {
            self.faults.extend(fault.map(|fault| *fault));
        }
        self.responses.push(response);
        Ok(())
    }

    /// Scores `batch`, which holds the tokens of this chunk's responses in order.
    pub fn score(&mut self, batch: &HostBatch, scan: &Scan) -> Result<()> {
        let options = scan.options;
        // Chunks are already spread over the threads.
        let scoring = Options { threads: Some(1), ..options.scoring.skipping_invalid() };
        let (gaps, scores) = match options.keep.gaps {
            true => token_gaps(batch, &scoring).map(|(gaps, scores)| (Some(gaps), scores))?,
            false => (None, response_scores(batch, &scoring)?),
        };
        let played = self.trials.iter_mut().flat_map(|trial| trial.bridge.iter_mut().chain(&mut trial.continuation));
        for (index, response) in self.responses.iter_mut().chain(played).enumerate() {
            let span = batch.span(index);
            (response.disagreement, response.agreement) = (scores.disagreement[index], scores.agreement[index]);
            (response.tokens, response.status) = (scores.tokens[index], scores.status[index]);
            if response.status.is_invalid() && options.scoring.on_invalid == OnInvalid::Raise {
                let Some(Error::Invalid { token, side, value, status, .. }) = reference::fault(batch, span, index)
                else {
                    return Err(changed());
                };
                let fault = response.place.fault(Cause::Invalid { token, side, value, status });
                self.faults.push(*fault.advise("To leave such responses unscored, pass", [Setting::SkipInvalid]));
            }
            if response.status == Status::Ok && scan.evidence {
                response.evidence.gather(batch, span, response.tokens as usize);
            }
            if let Some(gaps) = &gaps {
                response.kept.get_or_insert_default().gaps = Some(match gaps {
                    Gaps::F32(gaps) => Gaps::F32(gaps[span.start..][..span.len].to_vec()),
                    Gaps::F64(gaps) => Gaps::F64(gaps[span.start..][..span.len].to_vec()),
                });
            }
            if options.keep.values {
                response.kept.get_or_insert_default().values = Some(values(batch, span));
            }
        }
        self.faults.sort_by_key(|fault| fault.place.order());
        Ok(())
    }
}

fn unscored(reader: Reader, scan: &Scan, packed: &mut Packed) -> Judged<Response> {
    let mut response = Response::unscored(reader.place.clone(), Labels::default());
    if reader.rules.demands.labels_only {
        return Ok(response);
    }
    let extent = reader.tokens(packed)?;
    response.token_ids = reader.token_ids(extent, packed)?;
    response.extent = extent;
    if scan.options.keep.token_ids {
        response.kept.get_or_insert_default().token_ids = Some(reader.response_ids(extent)?);
    }
    response.evidence = Evidence::new(reader.ends(extent, packed)?);
    if reader.rules.demands.own_fields {
        let json = reader.record.json(extent).map_err(|cause| reader.place.fault(cause))?;
        response.kept.get_or_insert_default().json = Some(json);
    }
    Ok(response)
}

/// The record's place, named by those of its ids that it has.
fn by_ids(reader: Reader) -> Option<Place> {
    let (Labels { task, trajectory, turn, .. }, _) = reader.given_ids();
    let ids = [("task", task), ("trajectory", trajectory), ("turn", turn.map(Name::Integer))];
    let named = ids.into_iter().filter_map(|(field, id)| Some(format!("{field} {}", excerpt(&id?.id().to_string()))));
    let ids = named.reduce(|ids, id| format!("{ids}, {id}"))?.into();
    Some(Place { at: At::Ids { row: reader.place.row()?, ids }, ..reader.place.clone() })
}

fn values(batch: &HostBatch, Span { row, start, len }: Span) -> Values {
    let tokens = || start..start + len;
    Values {
        student: tokens().map(|token| batch.student.number(row, token)).collect(),
        teacher: tokens().map(|token| batch.teacher.number(row, token)).collect(),
        mask: tokens().map(|token| batch.mask.is_none_or(|mask| mask.number(row, token) == 1.0)).collect(),
    }
}

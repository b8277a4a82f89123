//! One pass over inputs of any format: decode, apply the rules and score, block by block and in order.

use std::ops::ControlFlow;
use std::path::Path;

use super::chunk::Chunk;
use super::ordered::in_order;
use super::{Input, ReadOptions};
use crate::base::threads;
use crate::formats::{Block, Source, Stamp, Watch};
use crate::records::{Demands, Fields, Needs, Packed, Reader, Role, Rules, is_trial};
use crate::{Cause, Device, Error, Result, Setting};

/// Past this many, threads only wait for the one that reads.
const MOST_THREADS: usize = 16;

pub(super) struct Scan<'a> {
    pub options: &'a ReadOptions,
    pub demands: Demands,
    /// Whether to gather the guard's evidence.
    pub evidence: bool,
    /// Whether to go on after a bad record.
    pub every_fault: bool,
    /// Whether to name records by their ids, because their rows mean nothing to the user.
    pub place_by_ids: bool,
}

impl<'a> Scan<'a> {
    pub fn new(options: &'a ReadOptions, role: Role) -> Self {
        let ReadOptions { needs, single_task, assume_eligible, keep, .. } = *options;
        let evidence = needs > Needs::Scores;
        let demands = Demands {
            role,
            needs,
            single_task,
            assume_eligible,
            compare_ids: evidence || keep.token_ids,
            count_ids: keep.token_ids,
            own_fields: keep.json,
            ..Demands::default()
        };
        Self { options, demands, evidence, every_fault: false, place_by_ids: false }
    }

    /// Passes every chunk to `sink`, and stops at the first fault.
    pub fn strictly(&self, inputs: &[Input], mut sink: impl FnMut(Chunk) -> Result<()> + Send) -> Result<()> {
        let sink = |mut chunk: Chunk| match std::mem::take(&mut chunk.faults).into_iter().next() {
            Some(fault) => Err(Error::Data(Box::new(fault))),
            None => sink(chunk),
        };
        self.run(inputs, sink, Err)
    }

    /// Passes every chunk to `sink`. What ends one input early goes to `failed`, which may let the rest go on.
    pub fn run(
        &self,
        inputs: &[Input],
        mut sink: impl FnMut(Chunk) -> Result<()> + Send,
        mut failed: impl FnMut(Error) -> Result<()>,
    ) -> Result<()> {
        self.options.scoring.device.describe()?;
        let rules = Rules::new(&self.options.fields, self.demands);
        let watch = self.options.watch();
        let metas = if self.demands.role == Role::Rollouts { &self.options.meta[..] } else { &[] };
        let (mut unused_metas, mut is_complete) = (metas.iter(), true);
        for input in inputs {
            let read = input.open(&watch).and_then(|source| {
                let takes_meta = source.is_array_file();
                let meta = match takes_meta && !metas.is_empty() {
                    true => Some(Input::file(unused_metas.next().ok_or_else(one_meta_each)?).open(&watch)?),
                    false => None,
                };
                let lacks_meta = takes_meta && meta.is_none();
                self.source(source, meta, &rules, &watch, |mut chunk| {
                    if lacks_meta {
                        suggest_meta(&mut chunk);
                    }
                    sink(chunk)
                })
            });
            // A cancelled stream looks like a damaged one to its decoder.
            if watch.is_cancelled() {
                return Err(Error::Cancelled);
            }
            is_complete &= read.is_ok();
            read.or_else(&mut failed)?;
        }
        if is_complete && unused_metas.next().is_some() { Err(one_meta_each()) } else { Ok(()) }
    }

    fn source(
        &self,
        source: Source,
        meta: Option<Source>,
        rules: &Rules,
        watch: &Watch,
        mut sink: impl FnMut(Chunk) -> Result<()> + Send,
    ) -> Result<()> {
        let stamps: Vec<Stamp> = std::iter::once(&source).chain(&meta).filter_map(|one| one.stamp.clone()).collect();
        let verify = || stamps.iter().try_for_each(Stamp::verify);
        let useful = source.bytes.map_or(MOST_THREADS, |bytes| (bytes >> 20).min(MOST_THREADS as u64) as usize);
        // A block should fit a core's cache, or be worth a GPU's while.
        let block_tokens = if matches!(self.options.scoring.device, Device::Cuda(_)) { 1 << 22 } else { 1 << 16 };

        // A block of a distributed dataset keeps its own columns, so it loses no id.
        let mut should_warn = !self.place_by_ids;
        let take = |mut chunk: Chunk| {
            verify()?;
            if let Some(fault) = chunk.unread_id.take().filter(|_| should_warn) {
                watch.warn(fault.advise("The scores go without every id that cannot be read", []));
                should_warn = false;
            }
            sink(chunk)
        };
        let read = source.blocks(meta, rules, block_tokens).and_then(|mut blocks| {
            let next = move || if watch.is_cancelled() { Some(Err(Error::Cancelled)) } else { blocks.next() };
            in_order(
                threads::count(self.options.scoring.threads, useful),
                std::iter::from_fn(next),
                |packed, block| self.chunk(block, rules, packed),
                take,
            )
        });
        // A change explains any other error.
        verify().and(read)
    }

    /// `packed` is only memory to reuse.
    fn chunk(&self, block: Block, rules: &Rules, packed: &mut Packed) -> Result<Chunk> {
        let mut chunk = Chunk::default();
        packed.truncate(0);
        block(&mut |place, record| {
            let responses_before = packed.responses();
            let record = record.map_err(|cause| place.fault(cause));
            if let Err(fault) = record.and_then(|record| chunk.add(Reader { rules, record, place }, self, packed)) {
                packed.truncate(responses_before);
                chunk.faults.push(*fault);
            }
            if self.every_fault || chunk.faults.is_empty() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        if !self.demands.labels_only {
            chunk.score(&packed.batch()?, self)?;
        }
        Ok(chunk)
    }
}

fn suggest_meta(chunk: &mut Chunk) {
    for fault in chunk.faults.iter_mut().filter(|fault| matches!(fault.cause, Cause::MissingLabel { .. })) {
        let text = "To add fields from JSON Lines, pass".into();
        fault.advice.push(crate::Advice { text, settings: vec![Setting::Meta] });
    }
}

fn one_meta_each() -> Error {
    Error::Argument("give one meta file for each safetensors or npz file, in the same order, or none at all".into())
}

/// Whether a file's first record is a trial. `None` if it has none to go by, or can be read only once.
pub fn holds_trials(path: &Path, fields: &Fields) -> Option<bool> {
    if path == Path::new("-") || !path.is_file() {
        return None;
    }
    let source = Input::file(path).open(&Watch::default()).ok()?;
    if source.is_array_file() {
        return Some(false);
    }
    let rules = Rules::new(fields, Demands { role: Role::Trials, ..Demands::default() });
    let first_block = source.blocks(None, &rules, 1).ok()?.next()?.ok()?;
    let mut answer = None;
    let read = first_block(&mut |_, record| {
        answer = record.ok().map(is_trial);
        ControlFlow::Break(())
    });
    read.ok().and(answer)
}

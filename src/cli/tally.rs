//! What a command has read, for its summary.

use std::collections::BTreeMap;

use crate::base::text::counted;
use crate::io::{ReadOptions, Response, Table, TrialRecord};
use crate::{Result, Status};

/// Responses, counted for a summary.
#[derive(Default)]
pub struct Tally {
    pub responses: usize,
    tokens: u64,
    unscored: BTreeMap<Status, usize>,
}

impl Tally {
    pub fn add(&mut self, response: &Response) {
        self.responses += 1;
        self.tokens += u64::from(response.tokens);
        if response.status != Status::Ok {
            *self.unscored.entry(response.status).or_default() += 1;
        }
    }

    pub fn add_batch(&mut self, rollouts: &[Response], trials: &[TrialRecord]) {
        let played = trials.iter().flat_map(|trial| trial.bridge.iter().chain(&trial.continuation));
        rollouts.iter().chain(played).for_each(|response| self.add(response));
    }

    pub fn of(table: &Table) -> Self {
        let mut tally = Self::default();
        tally.add_batch(table.rollouts(), table.trials());
        tally
    }

    pub fn describe(&self, options: ReadOptions) -> Result<String> {
        let unscored: String =
            self.unscored.iter().map(|(status, count)| format!(", {count} {}", status.name())).collect();
        let (responses, tokens) = (counted(self.responses, "response"), counted(self.tokens, "token"));
        Ok(format!("{responses} ({tokens}{unscored}) on {}", options.scoring.device.describe()?))
    }
}

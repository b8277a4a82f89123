//! Reads one batch for a report or an explanation, with the fields that only they look at.

use std::borrow::Cow;

use super::story::{Said, Texts};
use crate::dataset::folder::Recorded;
use crate::formats::json;
use crate::io::{Keep, Needs, ReadOptions, Response, Table, TrialRecord};
use crate::records::Field;
use crate::{OnInvalid, Result};

/// A batch that has been read.
pub(super) struct LoadedBatch {
    pub table: Table,
    pub texts: Texts,
    /// Each response's `success`, if that was asked for.
    pub success: Vec<Option<bool>>,
    /// Each response's value of what the run ranked by, if that was not disagreement. NaN stands for none.
    pub ranked_values: Vec<f64>,
}

/// What to read besides scores.
#[derive(Clone, Copy)]
pub(super) struct Extras<'a> {
    /// Says of which responses to keep the text.
    pub text: Option<&'a (dyn Fn(&Response) -> bool + Sync)>,
    pub success: bool,
}

impl LoadedBatch {
    /// The guard stops nothing here: a report is how one looks at a fault.
    pub fn read(recorded: &Recorded, options: &ReadOptions, extras: Extras) -> Result<Self> {
        let text = extras.text.is_some();
        let mut options = ReadOptions { needs: Needs::States, allow_suspect: true, ..options.clone() };
        if recorded.skip_invalid {
            options.scoring.on_invalid = OnInvalid::Skip;
        }
        let ranked_field = recorded.rank_by.field();
        options.keep = Keep { json: text || extras.success || ranked_field.is_some(), values: text, ..Keep::default() };
        let (mut row, mut success, mut texts) = (0, Vec::new(), Texts::default());
        let mut ranked_values = Vec::new();
        let table = Table::read_each(&recorded.rollouts, &recorded.trials, &options, |response| {
            if let Some(field) = ranked_field {
                ranked_values.push(OwnFields::of(&response).get(field).unwrap_or(f64::NAN));
            }
            if extras.success {
                success.push(OwnFields::of(&response).flag(options.fields.source(Field::Success)));
            }
            if extras.text.is_some_and(|wanted| wanted(&response)) {
                texts.rollouts.insert(row, Said::of(&response, &options.fields));
            }
            row += 1;
            Ok(response.without_tokens())
        })?;
        if text {
            let bridge = |trial: &TrialRecord| trial.bridge.iter().map(|one| Said::of(one, &options.fields)).collect();
            texts.bridges = table.trials().iter().map(bridge).collect();
        }
        Ok(Self { table, texts, success, ranked_values })
    }
}

/// A response's own fields. They are only shown, so one of the wrong type counts as absent.
pub(super) struct OwnFields<'a>(&'a str);

impl<'a> OwnFields<'a> {
    pub fn of(response: &'a Response) -> Self {
        Self(response.json().unwrap_or("{}"))
    }

    /// The JSON of a field, under a name in any form that `--field` takes.
    pub fn json(&self, name: &str) -> Option<Cow<'a, str>> {
        json::field(self.0, name).filter(|value| value != "null")
    }

    pub fn get<T: serde::de::DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_str(&self.json(name)?).ok()
    }

    fn flag(&self, name: &str) -> Option<bool> {
        self.get(name).or_else(|| self.get::<f64>(name).map(|number| number != 0.0))
    }
}

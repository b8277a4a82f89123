//! Which fields one pass over the data looks for, and what it says when one is missing or wrong.

use super::lookalikes::Likeness;
use super::value::FromValue;
use super::{Field, Fields, Judged, Lookalike, Record, Value, is_trial, split_at_each};
use crate::base::place::Place;
use crate::{Cause, Fault, Setting};

/// Which fields a response of the rollouts must have. Each level adds to the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Needs {
    /// The two log-prob lists. Ids are read where they are given.
    #[default]
    Scores,
    /// `task`, `trajectory` and `turn`, for acceptance and the pool.
    Ids,
    /// A state and both flags, for selection.
    States,
}

/// What the records are.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Role {
    #[default]
    Rollouts,
    Trials,
}

/// What the caller wants of each record.
#[derive(Clone, Copy, Default)]
pub(crate) struct Demands {
    pub role: Role,
    pub needs: Needs,
    pub single_task: bool,
    pub assume_eligible: bool,
    /// Whether to read labels alone, and no tokens.
    pub labels_only: bool,
    /// Whether to compare the two sides' token ids.
    pub compare_ids: bool,
    /// Whether to count plain `token_ids` even with no teacher's ids to compare them with.
    pub count_ids: bool,
    /// Whether [`Record::json`] will be called.
    pub own_fields: bool,
}

/// A field that is found under both its names is read from the first choice.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Choice {
    First,
    Second,
}

/// A name to look for.
pub(crate) struct Sought<'a> {
    /// With dots for nested fields and list indices. Of `content.*.logprob`, this is `content`.
    pub name: &'a str,
    /// And this is `logprob`.
    pub within_items: Option<&'a str>,
    pub field: Field,
    pub choice: Choice,
}

pub(crate) struct Rules<'a> {
    pub fields: &'a Fields,
    pub demands: Demands,
    sought: Vec<Sought<'a>>,
    /// Those of the names that lead inside an object or a list.
    dotted: Vec<&'a str>,
    /// The fields that the caller has named, and that every response must therefore have.
    named: Vec<Field>,
}

impl<'a> Rules<'a> {
    pub fn new(fields: &'a Fields, demands: Demands) -> Self {
        let is_used = |&field: &Field| match field {
            _ if demands.labels_only && (Field::PER_TOKEN.contains(&field) || field == Field::Lengths) => false,
            _ if fields.is_renamed(field) => true,
            Field::Observation | Field::Actions => demands.needs == Needs::States,
            Field::TokenIds | Field::StudentTokenIds | Field::TeacherTokenIds => {
                demands.compare_ids || demands.own_fields
            }
            Field::TokenTexts => demands.own_fields,
            // Only reports look at these, in the record's JSON.
            Field::Action | Field::Success => false,
            _ => true,
        };
        let (mut sought, mut named) = (Vec::new(), Vec::new());
        for field in Field::ALL.iter().copied().filter(is_used) {
            if !fields.is_waived(field) {
                let (name, within_items) = split_at_each(fields.source(field));
                sought.push(Sought { name, within_items, field, choice: Choice::First });
            }
            if demands.role == Role::Trials {
                // Trials seldom come from the program that wrote the rollouts. So they may keep the standard name of
                // a renamed field, and a `mask` although the rollouts are said to have none.
                if (fields.is_renamed(field) || field == Field::Mask) && !fields.is_taken(field.name()) {
                    sought.push(Sought { name: field.name(), within_items: None, field, choice: Choice::Second });
                }
            } else if fields.is_renamed(field) && field != Field::Offsets && !Field::OF_TRIALS.contains(&field) {
                named.push(field);
            }
        }
        let dotted = sought.iter().map(|sought| sought.name).filter(|name| name.contains('.')).collect();
        Self { fields, demands, sought, dotted, named }
    }

    /// The names to look for, first choices before second ones.
    pub fn sought(&self) -> &[Sought<'a>] {
        &self.sought
    }

    /// The fields that are read under this dotted name.
    pub fn fields_named(&self, name: &str) -> impl Iterator<Item = &Sought<'a>> {
        // Every key of every JSON record comes here. The first byte rules out most names without a call of `memcmp`.
        let is_match = move |sought: &str| sought.as_bytes().first() == name.as_bytes().first() && sought == name;
        self.sought.iter().filter(move |sought| sought.name.len() == name.len() && is_match(sought.name))
    }

    /// Whether a field lies inside the object or list of this dotted name.
    pub fn looks_inside(&self, name: &str) -> bool {
        self.dotted.iter().any(|dotted| dotted.strip_prefix(name).is_some_and(|rest| rest.starts_with('.')))
    }

    /// How a field of this dotted name, under which nothing is sought, could describe padding.
    #[inline]
    pub fn likeness(&self, name: &str) -> Likeness {
        let Likeness { as_list, as_single } = Likeness::of(name);
        let matters = |class: &Lookalike| !self.demands.labels_only && !self.fields.is_waived(class.field());
        Likeness { as_list: as_list.filter(matters), as_single: as_single.filter(matters) }
    }

    /// The fields that a response of the rollouts usually must have.
    pub fn expected(&self) -> impl Iterator<Item = Field> {
        let Demands { needs, single_task, assume_eligible, .. } = self.demands;
        let is_expected = move |field: &Field| match field {
            Field::Student | Field::Teacher => true,
            Field::Task => needs >= Needs::Ids && !single_task,
            Field::Trajectory | Field::Turn => needs >= Needs::Ids,
            Field::State => needs == Needs::States,
            Field::ValidActions | Field::ReplayablePrefix => needs == Needs::States && !assume_eligible,
            _ => false,
        };
        Field::ALL.iter().copied().filter(is_expected).chain(self.named.iter().copied())
    }

    /// Whether a format may leave a column undecoded. `has` tells which fields have columns, and `has_every_state`
    /// that no row's state is null.
    pub fn can_skip(&self, field: Field, has: impl Fn(Field) -> bool, has_every_state: bool) -> bool {
        match field {
            _ if self.fields.is_renamed(field) => false,
            Field::Observation | Field::Actions => has_every_state,
            Field::TokenIds | Field::StudentTokenIds => {
                // Without a mask or lengths, only the ids can show the guard that a run of zeros is no padding.
                let has_ends = has(Field::Mask) || has(Field::Lengths);
                !self.demands.count_ids && !has(Field::TeacherTokenIds) && (has_ends || !self.demands.compare_ids)
            }
            _ => false,
        }
    }

    /// Says that `field` is not in `record`, and how to go on.
    pub fn missing(&self, field: Field, record: &dyn Record, place: &Place) -> Box<Fault> {
        if field == Field::Student {
            if is_trial(record) {
                return place.fault("this is a trial, where a response of the rollouts was expected");
            }
            if let Some(advice) = record.unwrapping_advice() {
                return place.fault("this object holds many responses, but a record is one").advise(&advice, []);
            }
        }
        self.missing_among(field, record.names(), place)
    }

    /// [`Rules::missing`], given the fields that are there.
    pub fn missing_among(&self, field: Field, present: Vec<super::FieldName>, place: &Place) -> Box<Fault> {
        use Field::*;
        let (text, guess) = match self.fields.likeliest(field, &present) {
            Some(name) => ("Try", name),
            None => ("If it has another name, pass", "NAME".to_owned()),
        };
        let is_renamed = self.fields.is_renamed(field);
        let name = if is_renamed { self.fields.source(field) } else { field.name() }.to_owned();
        let present = present.into_iter().map(|found| found.name).collect();
        let is_label = self.demands.role == Role::Rollouts
            && !is_renamed
            && matches!(field, Task | Trajectory | Turn | State | Actions | ValidActions | ReplayablePrefix);
        let cause =
            if is_label { Cause::MissingLabel { name, present } } else { Cause::MissingField { name, present } };
        let fault = place.fault(cause).advise(text, [field.read_from(&guess)]);
        let fault = match field {
            _ if is_renamed => fault,
            Task => fault.advise("If all rows are of one task, pass", [Setting::SingleTask]),
            State => fault.advise("An observation with its actions can take its place", []),
            ValidActions | ReplayablePrefix => {
                fault.advise("If it holds for every row, pass", [Setting::AssumeEligible])
            }
            _ => fault,
        };
        if is_label { fault.advise("read_rollouts asks for less with", [Setting::LowerNeeds]) } else { fault }
    }
}

/// One record under the rules. The other files of this folder add its methods.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    pub rules: &'a Rules<'a>,
    pub record: &'a dyn Record,
    pub place: &'a Place,
}

impl<'a> Reader<'a> {
    /// Refuses a name that the caller gave and that the record lacks, whether or not this pass uses the field.
    pub fn check_names(&self) -> Judged<()> {
        match self.rules.named.iter().find(|&&field| matches!(self.record.value(field), Ok(None))) {
            Some(&field) => Err(self.missing(field)),
            None => Ok(()),
        }
    }

    pub(super) fn name(&self, field: Field) -> String {
        if self.rules.fields.is_waived(field) { field.name() } else { self.rules.fields.source(field) }.to_owned()
    }

    pub(super) fn missing(&self, field: Field) -> Box<Fault> {
        self.rules.missing(field, self.record, self.place)
    }

    pub(super) fn wrong(&self, field: Field, expected: &'static str, found: &Value) -> Box<Fault> {
        self.place.fault(Cause::WrongValue { name: self.name(field), expected, found: found.describe() })
    }

    /// `None` if the field is absent.
    #[inline]
    pub(super) fn value(&self, field: Field) -> Judged<Option<Value<'a>>> {
        self.record.value(field).map_err(|cause| self.place.fault(cause))
    }

    /// `None` if the field is absent or null.
    #[inline]
    pub(super) fn given(&self, field: Field) -> Judged<Option<Value<'a>>> {
        Ok(self.value(field)?.filter(|value| !matches!(value, Value::Null)))
    }

    pub(super) fn optional<T: FromValue>(&self, field: Field) -> Judged<Option<T>> {
        self.given(field)?.map(|value| self.convert(field, &value)).transpose()
    }

    pub(super) fn required<T: FromValue>(&self, field: Field) -> Judged<T> {
        self.convert(field, &self.value(field)?.ok_or_else(|| self.missing(field))?)
    }

    fn convert<T: FromValue>(&self, field: Field, value: &Value) -> Judged<T> {
        T::from_value(value).ok_or_else(|| self.wrong(field, T::EXPECTED, value))
    }
}

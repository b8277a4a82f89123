//! The kinds of finding, and what to do about each.

use std::collections::BTreeMap;
use std::fmt;

use crate::base::text::counted;
use crate::{Advice, Cause, Error, Fault, Place, Result, Setting, Wording};

/// How many places a finding lists.
const PLACES: usize = 3;

macro_rules! kinds {
    ($($fault:literal $variant:ident $name:literal $unit:literal $title:literal $advice:literal $($setting:ident)?,)*) => {
        /// What a [`Finding`] is about.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum Kind { $(#[doc = $title] $variant),* }

        impl Kind {
            /// The name used in files, such as `shifted_teacher`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            /// A finding with no places yet. Advice that ends with a setting has no full stop of its own.
            fn finding(self, wording: Wording) -> Finding {
                let (fault, unit, title, text, settings) = match self {
                    $(Self::$variant => ($fault, $unit, $title, $advice, vec![$(Setting::$setting)?])),*
                };
                let stop = if settings.is_empty() { "" } else { "." };
                let advice = Advice { text: text.into(), settings }.worded(wording).unwrap_or_default() + stop;
                Finding { kind: self, fault, allowed: false, title, count: 0, unit, places: Vec::new(), advice, first: None }
            }
        }
    };
}

kinds! {
    true UnreadableFile "unreadable_file" "file" "A file cannot be read to its end"
        "Save or copy it again. Nothing past this place was checked.",
    true UnreadableRecord "unreadable_record" "record" "Records cannot be read"
        "Mend them, or name your own fields with" Fields,
    true NoResponses "no_responses" "batch" "No response has a score"
        "Check that the collector wrote the file, and that the mask is 1 on the response's tokens.",
    true UnequalLengths "unequal_lengths" "response" "Lists of one response differ in length"
        "Score the same tokens on both sides. Cutting one list to fit would misalign them.",
    true BadMask "bad_mask" "response" "A mask holds something other than 0 and 1"
        "Save the mask itself, not weights or labels.",
    true InvalidValue "invalid_value" "response" "Active values are not log-probs"
        "Mask the tokens that have no log-prob, or leave these responses unscored with" SkipInvalid,
    true RepeatedId "repeated_id" "response" "A task, trajectory and turn are repeated"
        "Drop rows that were copied to fill a batch. If ids restart in each batch, make the task's id unique.",
    true ShiftedTeacher "shifted_teacher" "response" "The teacher is shifted by a token or more"
        "Logits at position i score token i + 1: slice both sides alike, score the same token ids, and keep chunks in order.",
    true UnrelatedSides "unrelated_sides" "response" "The sides do not describe the same tokens"
        "Match each reply to its request, keep chunks in order, and use models that share a tokenizer.",
    true ZeroSide "zero_side" "response" "A side is all zeros"
        "Zeros usually stand for log-probs that were never computed. Score these responses again, in f32, or mask them out.",
    true FilledZeros "filled_zeros" "response" "Some of a side's values are filled with zeros"
        "Score the missing tokens, in f32, or mask out those that have no log-prob, such as a tool's output.",
    true UnmaskedPadding "unmasked_padding" "response" "Padding is scored, since no mask leaves it out"
        "Save a mask or lengths that leave it out. If the zeros are real tokens, a mask, lengths or token_ids will show that.",
    true TokenIdsDiffer "token_ids_differ" "response" "The sides scored different tokens"
        "Send the teacher the student's token ids, not its text, and use models that share a tokenizer.",
    true MissingLabel "missing_label" "response" "Ids, states or flags are missing"
        "Record them for every response.",
    true MixedIds "mixed_ids" "response" "An id is written both as a number and as text"
        "3 and \"3\" are different ids. Write each id one way.",
    true BadTrial "bad_trial" "trial" "Trials do not fit the rollouts or the options"
        "Pass the rollouts that the trials started from, and the horizons that they were played with.",
    true IdenticalTrialSides "identical_trial_sides" "trial" "Student and teacher are identical in trials"
        "Such a trial is accepted whatever was played. Score each of its responses with both models.",
    true RepeatedTrial "repeated_trial" "trial" "Trials are given twice"
        "Each copy of an accepted bridge would enter the pool. Drop the copies.",
    false AllZeros "all_zeros" "response" "Responses are 0 on every token"
        "Models that are sure of every token give this. If yours are not, the log-probs were never computed.",
    false PossiblePadding "possible_padding" "response" "The mask or lengths may leave padding in"
        "Sure models give such zeros too. If they are padding, they pull the scores of short responses towards 0.",
    false ScoresOnly "scores_only" "response" "The rollouts can be scored, but lack a field that selection needs"
        "The checks that need it were not run. Add it, or name it with" Fields,
    false PossibleShift "possible_shift" "response" "The teacher may be shifted"
        "There is too little evidence to be sure. Check more responses at once.",
    false UnknownAlignment "unknown_alignment" "response" "The data cannot tell whether the sides describe the same tokens"
        "Nothing shows that they do not. Saving both sides' token ids is the surer test.",
    false SwappedSides "swapped_sides" "response" "Student and teacher may be swapped"
        "That reverses the ranking. It is also what text looks like that was forced, or that the other model was shown.",
    false LastTokenGap "last_token_gap" "response" "The last token holds most of the gap"
        "The models may end a turn with different tokens. If so, mask that token.",
    false LastTokenZero "last_token_zero" "response" "The last token is always 0 on a side"
        "An end token may have been added with a placeholder for its log-prob. If so, score it or mask it.",
    false Renormalised "renormalised" "response" "A side's values look renormalised by top-p"
        "Save the log-probs from before top-p or top-k. A log-softmax in 16 bits on one side alone looks the same.",
    false TokenCount "token_count" "response" "There is not one token id for each log-prob"
        "If the ids hold the prompt too, all is well. Otherwise a log-prob may have been dropped, such as the first.",
    false ShortZeros "short_zeros" "response" "Some responses are all zeros on a side"
        "A model that is sure of every token gives this, and so does a missing value filled with 0.",
    false SkippedInvalid "skipped_invalid" "response" "Invalid responses are skipped"
        "They have no score, but they still enter the pool.",
    false EmptyResponse "empty_response" "response" "Responses have no active token"
        "They have no score and are never selected. Trainers write them for truncated prompts.",
    false IdenticalSides "identical_sides" "response" "Student and teacher are identical"
        "Unless the student is still a copy of the teacher, one model's log-probs were saved twice.",
    false MissingTurns "missing_turns" "gap" "Trajectories skip turns"
        "A window cannot cross a gap. Record every turn, and number turns one apart.",
    false SharedStart "shared_start" "trial" "Different trials start at the same turn"
        "Each one that is accepted enters the pool.",
    false InvalidActions "invalid_actions" "visit" "Visits are ineligible: valid_actions is false"
        "They take no part in selection.",
    false UnreplayablePrefix "unreplayable_prefix" "visit" "Visits are ineligible: replayable_prefix is false"
        "They take no part in selection.",
    false EmptyState "empty_state" "visit" "Visits are ineligible: the state is empty"
        "Record a state, or an observation and its actions.",
    false Unscored "unscored" "visit" "Visits are ineligible: the response has no score"
        "They take no part in selection.",
    false TooFewTurns "too_few_turns" "visit" "Visits are ineligible: fewer than K + H turns remain"
        "This is normal near the end of a trajectory. Shorter horizons leave more visits eligible.",
    false StatesNeverShared "states_never_shared" "task" "Trajectories almost never share a state"
        "If the key holds a step number, a time or the history, leave that out: each state now rests on one visit.",
    false StatesAlwaysShared "states_always_shared" "task" "Almost all visits are to the same state"
        "If the key is the task's prompt or a constant, add what tells situations apart.",
}

impl Kind {
    /// The faults that the guard stops on, in data that can be read and scored. Only these can be allowed.
    pub const GUARDED: &[Self] = &[
        Self::ShiftedTeacher,
        Self::UnrelatedSides,
        Self::ZeroSide,
        Self::FilledZeros,
        Self::UnmaskedPadding,
        Self::TokenIdsDiffer,
        Self::MixedIds,
        Self::IdenticalTrialSides,
        Self::RepeatedTrial,
    ];

    /// The notes that every reader shows as warnings. They stop nothing, since right data can have them.
    pub const WARNED: &[Self] = &[Self::AllZeros, Self::PossiblePadding];

    /// The one of [`Self::GUARDED`] that has this name.
    pub fn guarded(name: &str) -> Result<Self> {
        Self::GUARDED.iter().copied().find(|kind| kind.name() == name).ok_or_else(|| {
            let names: Vec<_> = Self::GUARDED.iter().map(|kind| kind.name()).collect();
            Error::Argument(format!("{name:?} is not a kind that can be allowed. Those are {}", names.join(", ")))
        })
    }
}

impl serde::Serialize for Kind {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// One kind of thing that is wrong, or worth knowing.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Finding {
    /// Which kind.
    pub kind: Kind,
    /// True if the data should not be trained on, and false for a note.
    pub fault: bool,
    /// True for what would be a fault if it had not been allowed.
    pub allowed: bool,
    /// What was found, in a line.
    pub title: &'static str,
    /// How many there are.
    pub count: usize,
    /// What `count` counts, such as `response`.
    pub unit: &'static str,
    /// The first few, each with its place and particulars. They are safe to print.
    pub places: Vec<String>,
    /// What to do.
    pub advice: String,
    /// The first place and its particulars, apart.
    #[serde(skip)]
    pub(crate) first: Option<(Place, String)>,
}

impl Finding {
    /// A finding of the guard as one message: its first place, what was found, and what to do.
    pub(super) fn into_fault(self) -> Box<Fault> {
        let (place, particulars) = self.first.expect("the guard's findings have places");
        let particulars = format!("{particulars}.\n{} ({})", self.title, counted(self.count, self.unit));
        place
            .fault(Cause::Suspect { kind: self.kind.name(), particulars })
            .advise(self.advice.trim_end_matches('.'), [])
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = if self.fault {
            "FAULT"
        } else if self.allowed {
            "allow"
        } else {
            "note "
        };
        writeln!(f, "{level}  {} ({})", self.title, counted(self.count, self.unit))?;
        for line in self.places.iter().flat_map(|place| place.lines()) {
            writeln!(f, "         {line}")?;
        }
        write!(f, "       {}", self.advice)
    }
}

pub(crate) struct Findings {
    found: BTreeMap<Kind, Finding>,
    wording: Wording,
}

impl Findings {
    pub fn new(wording: Wording) -> Self {
        Self { found: BTreeMap::new(), wording }
    }

    /// Adds to the count. Returns the finding if it has room for another place.
    fn tally(&mut self, kind: Kind, count: usize) -> Option<&mut Finding> {
        let finding = self.found.entry(kind).or_insert_with(|| kind.finding(self.wording));
        finding.count += count;
        (finding.places.len() < PLACES).then_some(finding)
    }

    /// `particulars` may be empty, and is called only for the first few of a kind.
    pub fn add(&mut self, kind: Kind, count: usize, place: &Place, particulars: impl FnOnce() -> String) {
        let Some(finding) = self.tally(kind, count) else { return };
        let particulars = particulars();
        finding.places.push(if particulars.is_empty() { place.to_string() } else { format!("{place}: {particulars}") });
        finding.first.get_or_insert((place.clone(), particulars));
    }

    /// Likewise, for what is in no one place.
    pub fn add_general(&mut self, kind: Kind, count: usize, text: impl FnOnce() -> String) {
        if let Some(finding) = self.tally(kind, count) {
            finding.places.push(text());
        }
    }

    pub fn count(&self, kind: Kind) -> usize {
        self.found.get(&kind).map_or(0, |finding| finding.count)
    }

    pub fn has_fault(&self) -> bool {
        self.found.values().any(|finding| finding.fault)
    }

    /// Lets these kinds pass, if they are [`Kind::GUARDED`].
    pub fn allow(&mut self, kinds: &[Kind]) {
        let is_allowed = |kind| kinds.contains(&kind) && Kind::GUARDED.contains(&kind);
        for finding in self.found.values_mut().filter(|finding| is_allowed(finding.kind)) {
            (finding.fault, finding.allowed) = (false, true);
        }
    }

    /// Files what was found under another kind.
    pub fn reclassify(&mut self, from: Kind, kind: Kind) {
        if let Some(Finding { count, places, first, .. }) = self.found.remove(&from) {
            self.found.insert(kind, Finding { count, places, first, ..kind.finding(self.wording) });
        }
    }

    /// Faults first.
    pub fn into_vec(self) -> Vec<Finding> {
        self.found.into_values().collect()
    }
}

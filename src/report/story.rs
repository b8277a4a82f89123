//! What happened at a chosen state, in the data's own words. `explain` prints it, and `report --text` draws it.

use hashbrown::HashMap;
use serde::Serialize;

use super::decided::{Decided, Task};
use super::numbers::shown;
use super::step::OwnFields;
use crate::io::{Fields, Response};
use crate::records::Field;
use crate::{Candidate, Verdict};

/// The text of a batch, as far as it was kept.
#[derive(Default)]
pub(super) struct Texts {
    /// By row.
    pub rollouts: HashMap<usize, Said>,
    /// By trial.
    pub bridges: Vec<Vec<Said>>,
}

/// One turn's text.
pub(super) struct Said {
    pub observation: Option<String>,
    pub action: Option<String>,
    pub tokens: Vec<Token>,
}

#[derive(Serialize)]
pub(super) struct Token {
    /// Its text. Failing that, `[id]`, and failing that `[#position]`.
    pub text: Box<str>,
    pub student_logp: f64,
    pub teacher_logp: f64,
    /// None where the token is masked or a value is not finite.
    pub gap: Option<f64>,
}

impl Said {
    pub fn of(response: &Response, fields: &Fields) -> Self {
        let own = OwnFields::of(response);
        let text = |name: &str| own.get(name).or_else(|| own.json(name).map(String::from));
        let values = response.values().expect("the values are kept with the text");
        let length = values.mask.len();
        let texts = own.get::<Vec<String>>(fields.source(Field::TokenTexts)).filter(|texts| texts.len() == length);
        let ids = [Field::StudentTokenIds, Field::TokenIds].into_iter();
        let ids = ids.filter_map(|field| own.get::<Vec<i64>>(fields.source(field))).find(|ids| ids.len() == length);
        let token = |index: usize| {
            let text = match (&texts, &ids) {
                (Some(texts), _) => texts[index].as_str().into(),
                (None, Some(ids)) => format!("[{}]", ids[index]).into(),
                (None, None) => format!("[#{index}]").into(),
            };
            let (student_logp, teacher_logp) = (values.student[index], values.teacher[index]);
            let gap = Some(student_logp - teacher_logp).filter(|gap| values.mask[index] && gap.is_finite());
            Token { text, student_logp, teacher_logp, gap }
        };
        let tokens = (0..length).map(token).collect();
        Self {
            observation: text(fields.source(Field::Observation)),
            action: text(fields.source(Field::Action)),
            tokens,
        }
    }

    /// The few tokens that move the response's disagreement most in the way that it points, largest first.
    /// Each comes with its position and its gap.
    pub fn largest_gaps(&self) -> Vec<(usize, &Token, f64)> {
        const MOST_TOKENS: usize = 5;
        let scored = self.tokens.iter().enumerate().filter_map(|(position, token)| Some((position, token, token.gap?)));
        let mut gaps: Vec<_> = scored.collect();
        let sign = gaps.iter().map(|&(_, _, gap)| gap).sum::<f64>().signum();
        gaps.retain(|&(_, _, gap)| sign * gap > 0.0);
        gaps.sort_by(|(_, _, a), (_, _, b)| b.abs().total_cmp(&a.abs()));
        gaps.truncate(MOST_TOKENS);
        gaps
    }
}

/// A chosen state's representative, and the trials that started in that state.
pub(super) struct Story<'a> {
    pub state: &'a Candidate<'a>,
    pub student: &'a Said,
    pub trials: Vec<TrialStory<'a>>,
}

pub(super) struct TrialStory<'a> {
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    pub index: usize,
    pub bridge: &'a [Said],
    pub sentence: String,
}

/// What a verdict says, in words.
pub(super) fn meaning(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::ReplayFailed => "Rejected: replaying the earlier actions did not reach this state again.",
        Verdict::TerminalHandoff => "Rejected: the episode ended with the bridge, so the student could not take over.",
        Verdict::IncompleteContinuation => "Rejected: the student did not play all its turns after the bridge legally.",
        Verdict::ShortOriginalWindow => {
            "Rejected: the original trajectory has too few turns from here to compare with."
        }
        Verdict::UnscoredResponse => "Rejected: one of the responses to be compared has no score.",
        Verdict::BelowMargin => "Rejected: the gain is below the margin.",
        Verdict::Accepted => "Accepted for training: the gain reaches the margin.",
    }
}

impl Decided<'_> {
    /// A story for each of the task's chosen states whose text was kept.
    pub fn stories<'s>(&'s self, task: &'s Task, texts: &'s Texts) -> impl Iterator<Item = Story<'s>> {
        task.frontier().iter().filter_map(move |state| {
            let student = texts.rollouts.get(&state.row)?;
            // A run's own selector may have chosen several visits to one state, and each has its own trial.
            let is_of_another_choice = |row| row != state.row && task.frontier().iter().any(|other| other.row == row);
            let here = |trial: &&usize| {
                let start = self.old_window(task, **trial)[0];
                self.visits[start].state == state.state && !is_of_another_choice(start)
            };
            let tell = |&index: &usize| TrialStory {
                index,
                bridge: &texts.bridges[index],
                sentence: self.sentence(task, state, index),
            };
            Some(Story { state, student, trials: task.trials.iter().filter(here).map(tell).collect() })
        })
    }

    fn sentence(&self, task: &Task, state: &Candidate, trial: usize) -> String {
        let decision = self.decisions[trial];
        let mut sentence = meaning(decision.verdict).to_owned();
        if let Some(gain) = decision.gain {
            let [old, new] = self.windows(task, trial).map(|mut window| shown(crate::method::mean::mean(&mut window)));
            let (gain, margin) = (shown(gain), self.options.accept.margin);
            sentence += &match self.own_acceptor {
                true => format!(" The run's own acceptor gave a gain of {gain}; the margin is {margin}."),
                false => format!(" Agreement went from {old} to {new}, a gain of {gain}; the margin is {margin}."),
            };
        }
        let start = self.trials[trial].start();
        if start != self.visits[state.row].id {
            sentence += &format!(" This trial started from another visit, at turn {}.", start.turn);
        }
        sentence
    }
}

//! Puts back together the student's prompts, which the loop saves as what each adds to the previous turn's.

use hashbrown::HashMap;
use serde::Deserialize;

use crate::TurnId;

/// The field of a saved response that holds a [`Delta`].
pub(super) const DELTA: &str = "student_prompt_delta";
/// The field that holds the whole prompt.
pub(super) const WHOLE: &str = "student_prompt_ids";

/// A prompt: the first `shared` tokens of the previous turn's, and then those `added`.
#[derive(Deserialize)]
struct Delta {
    shared: usize,
    added: Vec<i64>,
}

/// The turn and the prompt of each trajectory's latest response.
#[derive(Default)]
pub(super) struct Prompts(HashMap<String, (i64, Vec<i64>)>);

impl Prompts {
    /// The whole prompt of the response at `id`, from the JSON of its delta. Responses must come in the file's order.
    pub fn whole(&mut self, id: TurnId, delta: &str) -> Result<&[i64], String> {
        let delta: Delta = serde_json::from_str(delta).map_err(|error| format!("its {DELTA} is damaged: {error}"))?;
        let trajectory = serde_json::json!([id.task, id.trajectory]).to_string();
        let (turn, prompt) = self.0.entry(trajectory).or_default();
        let follows = turn.checked_add(1) == Some(id.turn) && delta.shared <= prompt.len();
        if delta.shared > 0 && !follows {
            return Err(format!("its {DELTA} needs the prompt of the previous turn, whose row must come first"));
        }
        *turn = id.turn;
        prompt.truncate(delta.shared);
        prompt.extend(delta.added);
        Ok(prompt)
    }
}

//! Rows grouped by task and put in playing order, which selection and acceptance both need.

use hashbrown::HashMap;

use crate::{Error, Id, Result, TurnId};

pub(crate) struct Tasks<'a> {
    numbers: HashMap<Id<'a>, usize>,
    /// Each task's rows, in order of the task's first appearance.
    pub rows: Vec<Vec<usize>>,
}

impl<'a> Tasks<'a> {
    pub fn group(tasks: impl Iterator<Item = Id<'a>>) -> Self {
        let mut numbers = HashMap::new();
        let mut rows: Vec<Vec<usize>> = Vec::new();
        let mut last = None;
        for (row, task) in tasks.enumerate() {
            // A task's rows are usually adjacent, which saves the lookup.
            let number = match last {
                Some((previous, number)) if previous == task => number,
                _ => *numbers.entry(task).or_insert_with(|| {
                    rows.push(Vec::new());
                    rows.len() - 1
                }),
            };
            rows[number].push(row);
            last = Some((task, number));
        }
        Self { numbers, rows }
    }

    pub fn rows_of(&self, task: Id<'a>) -> &[usize] {
        self.numbers.get(&task).map_or(&[], |&number| &self.rows[number])
    }
}

/// Sorts one task's rows by trajectory and turn, and refuses a repeated turn.
pub(crate) fn sort_turns<'r, 'a: 'r>(rows: &mut [usize], id: impl Fn(usize) -> &'r TurnId<'a>) -> Result<()> {
    let key = |row| (&id(row).trajectory, id(row).turn);
    if rows.is_sorted_by(|&a, &b| key(a) < key(b)) {
        return Ok(());
    }
    rows.sort_by_key(|&row| key(row));
    match rows.windows(2).find(|pair| key(pair[0]) == key(pair[1])) {
        Some(&[first, second]) => Err(Error::RepeatedTurn { first, second, turn: id(first).to_string() }),
        _ => Ok(()),
    }
}

/// Rollouts in playing order, in which acceptance finds old windows. `id` names a row.
pub(crate) struct Turns<'a, F> {
    tasks: Tasks<'a>,
    id: F,
}

impl<'r, 'a: 'r, F: Fn(usize) -> &'r TurnId<'a>> Turns<'a, F> {
    pub fn sorted(rows: usize, id: F) -> Result<Self> {
        let mut tasks = Tasks::group((0..rows).map(|row| id(row).task));
        tasks.rows.iter_mut().try_for_each(|rows| sort_turns(rows, &id))?;
        Ok(Self { tasks, id })
    }

    /// The rows of up to `most` consecutive turns from `start` on, or `None` if `start` is not among the rows.
    pub fn from(&self, start: &TurnId<'a>, most: usize) -> Option<&[usize]> {
        let (rows, id) = (self.tasks.rows_of(start.task), &self.id);
        let rows = &rows[rows.binary_search_by(|&row| id(row).cmp(start)).ok()?..];
        let following = rows.windows(2).take(most).take_while(|pair| id(pair[0]).precedes(id(pair[1])));
        Some(&rows[..most.min(1 + following.count())])
    }
}

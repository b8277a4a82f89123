//! Zeros that stand for log-probs that were never computed: whole responses, scattered tokens and padding.
//!
//! Exact zeros can be right. A log-softmax in bf16 gives one for any token above about 95%, and so for most of a loop.

use hashbrown::HashSet;

use super::findings::{Findings, Kind};
use super::parts::{Member, Part, files};
use super::token::{BRIEF, HARD, JUST_BELOW_ZERO, SIDES, SURE, Token, WINDOW, other, shape};
use crate::Side;
use crate::base::text::counted;

/// Whether a side is recorded so coarsely that it is often exactly 0 where nothing suggests a fault.
///
/// That leaves out files that are all zeros, and such responses unless they are brief: a sure one-token answer is.
fn is_coarse(batch: &[&[Member]], side: Side) -> bool {
    let (mut zeros, mut tokens) = (0, 0);
    let is_zero = |member: &&Member| member.evidence().is_zero(side);
    for members in batch {
        for file in files(members) {
            let in_file = || file.iter().map(|&index| &members[index]);
            if in_file().all(|member| is_zero(&member)) {
                continue;
            }
            for member in in_file().filter(|member| !is_zero(member) || member.response.tokens <= BRIEF) {
                zeros += member.evidence().sample.iter().filter(|token| token.of(side) == 0).count();
                tokens += member.evidence().sample.len();
            }
        }
    }
    zeros * 20 > tokens
}

/// Whether the models are sure of every token, and some values show it by being just below 0.
fn is_all_sure(batch: &[&[Member]]) -> bool {
    let mut tokens = batch.iter().copied().flatten().flat_map(|member| &member.evidence().sample);
    tokens.clone().any(|&token| token != Token::ZERO) && tokens.all(|token| token.is_sure())
}

/// The number of tasks. A response with no task stands for one.
fn tasks<'a>(members: impl Iterator<Item = &'a Member<'a>>) -> usize {
    members.enumerate().map(|(index, member)| member.task.ok_or(index)).collect::<HashSet<_>>().len()
}

/// Finds responses with a side that is all zeros, and returns which of them are faults.
///
/// `batch` is every response that was read, which shows whether the models are ever that sure.
pub(super) fn whole_responses(members: &[Member], batch: &[&[Member]], findings: &mut Findings) -> Vec<bool> {
    let mut blamed = vec![false; members.len()];
    if !members.iter().any(|member| member.evidence().zeros.contains(&true)) {
        return blamed;
    }
    let all_sure = is_all_sure(batch);
    let fine_sides: Vec<Side> = SIDES.into_iter().filter(|&side| !all_sure && !is_coarse(batch, side)).collect();
    let is_blank = |member: &Member| member.evidence().zeros == [true; 2] && member.response.tokens >= WINDOW as u32;
    let blanks = || members.iter().filter(|member| is_blank(member));
    let many_blanks = !fine_sides.is_empty() && blanks().count() >= 6 && tasks(blanks()) >= 2;
    for file in files(members) {
        let in_file = || file.iter().map(|&index| &members[index]);
        let is_varied = || {
            let doubted = in_file().map(|member| member.response.agreement).filter(|&agreement| agreement <= -0.1);
            tasks(in_file()) >= 2 || doubted.map(f64::to_bits).collect::<HashSet<_>>().len() >= 4
        };
        let throughout = fine_sides.iter().any(|&side| in_file().all(|member| member.evidence().is_zero(side)))
            && in_file().map(|member| u64::from(member.response.tokens)).sum::<u64>() >= 4
            && is_varied();
        for &index in file.iter().filter(|&&index| members[index].evidence().zeros.contains(&true)) {
            let (response, evidence) = (members[index].response, members[index].evidence());
            let is_contradicted = |&side: &Side| {
                let unlikely = evidence.sample.iter().filter(|token| token.is_unlikely_zero(side)).count();
                evidence.is_zero(side) && unlikely >= 6 && unlikely * 5 >= evidence.sample.len()
            };
            blamed[index] =
                throughout || (many_blanks && is_blank(&members[index])) || fine_sides.iter().any(is_contradicted);
            let kind = if blamed[index] { Kind::ZeroSide } else { Kind::ShortZeros };
            findings.add(kind, 1, &response.place, || {
                let side = match evidence.zeros {
                    [true, true] => "both sides are".into(),
                    [student, _] => format!("the {} is", if student { Side::Student } else { Side::Teacher }),
                };
                format!("{side} 0 on {}", counted(response.tokens, "active token"))
            });
        }
    }
    blamed
}

/// How many tokens there are, and on how many of them a side is exactly 0.
#[derive(Clone, Copy, Default)]
struct Tally {
    tokens: u32,
    zeros: u32,
}

impl Tally {
    fn add(&mut self, surprise: u8) {
        self.tokens += 1;
        self.zeros += u32::from(surprise == 0);
    }

    fn share(self) -> f32 {
        self.zeros as f32 / self.tokens.max(1) as f32
    }

    fn total(quarters: &[Self]) -> Self {
        let sum = |of: fn(&Self) -> u32| quarters.iter().map(of).sum();
        Self { tokens: sum(|quarter| quarter.tokens), zeros: sum(|quarter| quarter.zeros) }
    }
}

/// Whether a side is often nearly sure, though not exactly 0, of tokens that are hard for the other.
/// It then really knows more, as a teacher does that was shown the answer, and its zeros may be right.
fn knows_more(part: &Part, side: Side) -> bool {
    let hard = part.rows.iter().copied().flatten().filter(|token| token.of(other(side)) >= HARD);
    let values = hard.map(|token| token.of(side)).filter(|&value| value > 0);
    values.clone().filter(|&value| value <= SURE).count() * 4 > values.count()
}

/// Whether the zeros of the side that wrote the tokens are those of top-p, which leaves a likely token alone in the
/// nucleus. They then take in most tokens that the other side finds easy. Its other values are not just below 0, and
/// lie in both halves of the responses.
fn is_top_p(part: &Part, author: Side) -> bool {
    let (mut sure, mut easy) = (Tally::default(), Tally::default());
    let (mut below_zero, mut just_below) = ([0; 2], 0);
    for row in &part.rows {
        for (at, token) in row.iter().enumerate() {
            let value = token.of(author);
            below_zero[at * 2 / row.len()] += u32::from(value > 0);
            just_below += u32::from(JUST_BELOW_ZERO.contains(&value));
            match token.of(other(author)) {
                ..=SURE => sure.add(value),
                HARD.. => {}
                _ => easy.add(value),
            }
        }
    }
    let all_below = below_zero[0] + below_zero[1];
    let is_spread = below_zero.iter().all(|&count| count * 25 > all_below);
    sure.share() >= 0.9 && easy.share() >= 0.6 && is_spread && just_below * 25 <= all_below
}

/// Finds a side that is exactly 0, in a part of `whole`, without regard to how hard the other side finds the token.
pub(super) fn filled(part: &Part, whole: &Part, author: Side) -> Option<(Kind, String)> {
    let explains = |part, side| knows_more(part, side) || (side == author && is_top_p(part, side));
    let is_excused = |side| explains(part, side) || explains(whole, side);
    let particulars = SIDES.into_iter().find_map(|side| filled_side(part, side).filter(|_| !is_excused(side)))?;
    Some((Kind::FilledZeros, particulars))
}

fn filled_side(part: &Part, side: Side) -> Option<String> {
    const QUARTERS: usize = 4;
    if !part.rows.iter().copied().flatten().any(|token| token.is_unlikely_zero(side)) {
        return None;
    }
    // By whether the other side finds the token hard. Each of that side's shapes counts once in a quarter.
    let [mut hard, mut easy] = [[Tally::default(); QUARTERS]; 2];
    let mut seen = [[false; 1 << WINDOW]; QUARTERS];
    for row in &part.rows {
        // A format's first and last tokens may be forced, or drilled into one model alone.
        for at in 1..row.len() - 1 {
            let quarter = at * QUARTERS / row.len();
            if std::mem::replace(&mut seen[quarter][usize::from(shape(row, at, other(side)))], true) {
                continue;
            }
            let (value, is_hard) = (row[at].of(side), row[at].of(other(side)) >= HARD);
            let tally = if is_hard { &mut hard[quarter] } else { &mut easy[quarter] };
            tally.add(value);
        }
    }
    let all_hard = Tally::total(&hard);
    // Rounding and top-p give far more zeros on easy tokens than on hard ones.
    let is_filled = |hard: Tally, easy: Tally, least: f32| {
        hard.zeros >= 20 && hard.share() >= least && hard.share() >= 0.45 * easy.share()
    };
    let in_quarter = (0..QUARTERS).any(|quarter| is_filled(hard[quarter], easy[quarter], 0.5));
    // A side that tells -0.001 from 0 is seldom exactly 0, so there fewer zeros suffice if they ignore the other side.
    let all_easy = Tally::total(&easy);
    let values = || part.rows.iter().copied().flatten().map(|token| token.of(side));
    let is_fine = || values().filter(|&value| value == 1).count() * 50 >= values().count();
    let is_blind = (0.75..1.33).contains(&(all_hard.share() / all_easy.share()));
    if !in_quarter && !is_filled(all_hard, all_easy, if is_blind && is_fine() { 0.1 } else { 0.2 }) {
        return None;
    }
    let place = match (part.start, hard[0].share() - hard[QUARTERS - 1].share()) {
        (Some(start), _) => format!(", from about active token {start}"),
        (_, 0.6..) => ", mostly at the start of each response".into(),
        (_, ..-0.6) => ", mostly at the end of each response".into(),
        _ => String::new(),
    };
    let (percent, other) = (100.0 * all_hard.share(), other(side));
    Some(format!("the {side} is exactly 0 on {percent:.0}% of the tokens where the {other} is below -1{place}"))
}

/// Finds rows that were filled out.
pub(super) fn padding(members: &[Member], findings: &mut Findings) {
    let runs: Vec<&Member> = members.iter().filter(|member| member.evidence().padding > 0).collect();
    let marked: Vec<&Member> = runs.iter().copied().filter(|member| member.evidence().marked).collect();
    let padded = filled_to_one_width(members, runs).unwrap_or(marked);
    if let Some(first) = padded.first() {
        let (padding, tokens) = (first.evidence().padding, first.response.tokens);
        findings.add(Kind::UnmaskedPadding, padded.len(), &first.response.place, || {
            format!("{padding} of its {tokens} active tokens look like padding: one value on each side, at an end")
        });
    }
}

/// The `runs` that fill rows out to a common width. A format's sure ending also makes a run, but at any width.
fn filled_to_one_width<'m, 'a>(members: &[Member], mut runs: Vec<&'m Member<'a>>) -> Option<Vec<&'m Member<'a>>> {
    let widths: HashSet<u32> = runs.iter().map(|member| member.response.tokens).collect();
    let as_wide = members.iter().filter(|member| widths.contains(&member.response.tokens)).count();
    let with_runs = runs.len();
    runs.retain(|member| member.evidence().abrupt);
    if runs.len() * 2 < with_runs || runs.len() * 3 < as_wide {
        return None;
    }
    let mut seen = HashSet::new();
    let is_new = |member: &&Member<'a>| seen.insert((member.response.tokens, &member.evidence().sample));
    let distinct: Vec<&Member> = runs.iter().copied().filter(is_new).collect();
    let lengths: HashSet<u32> = distinct.iter().map(|member| member.evidence().padding).collect();
    // A long run before a few tokens may be the sure opening of a format, such as a tool call.
    let is_opening = |member: &&Member| member.evidence().leading && member.evidence().sample.len() < 2 * WINDOW;
    let is_long = lengths.iter().all(|&length| length >= 32) && !distinct.iter().all(is_opening);
    if distinct.len() < 4 || !(lengths.len() >= 4 || (is_long && tasks(distinct.iter().copied()) >= 2)) {
        return None;
    }
    // Neighbours whose runs are short and of one length may be one response that drifts as it is repeated.
    let size = |member: &Member| (member.response.tokens, member.evidence().padding);
    let pairs = || distinct.windows(2).filter(|pair| is_long || size(pair[0]) != size(pair[1]));
    let as_wide = pairs().filter(|pair| pair[0].response.tokens == pair[1].response.tokens).count();
    (as_wide * 5 >= pairs().count() * 3).then_some(runs)
}

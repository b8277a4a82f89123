//! Whether the two sides describe the same tokens. docs/check.md gives the reasons and the measured rates.
//!
//! A poor likeness is never a fault by itself, since a weak student is rightly unlike its teacher. There must also be
//! something that right data cannot show.

use std::ops::Range;

use super::evidence::APART;
use super::findings::Kind;
use super::parts::Part;
use super::token::{HARD, MARKER, SIDES, Steps, Token, WINDOW, logp, other, shape, surprise};
use crate::Side;
use crate::base::text::counted;

/// Each response is cut into this many slices, since a fault can start anywhere in it.
const SLICES: usize = 8;
/// The furthest shift that is looked for. A further one shows as unrelated sides.
const FURTHEST: usize = 64;
/// On tokens that one model sampled, no other model's log-prob can lead by more than 1/e on average: the sum of
/// `p * ln(q / p)` over the tokens where `q > p` is at most that.
const MOST_LEAD: f32 = 1.0 / std::f32::consts::E;
/// Fewer distinct tokens than this can all come from one short response that drifts as it is repeated.
const FEWEST: u32 = 40;

/// Sums over some tokens.
#[derive(Clone, Copy, Default)]
struct Sums {
    steps: Steps,
    /// By how much the student's log-prob is above the teacher's where it is, and the reverse.
    leads: [f32; 2],
}

impl Sums {
    fn push(&mut self, before: Token, token: Token) {
        const LARGEST: f32 = 6.0;
        self.steps.push(token.step(before, Side::Student), token.step(before, Side::Teacher));
        let gap = logp(token.of(Side::Student)) - logp(token.of(Side::Teacher));
        self.leads[0] += gap.clamp(0.0, LARGEST);
        self.leads[1] += (-gap).clamp(0.0, LARGEST);
    }

    fn total(slices: &[Self]) -> Self {
        let mut total = Self::default();
        for slice in slices {
            total.steps.add(&slice.steps);
            total.leads = [total.leads[0] + slice.leads[0], total.leads[1] + slice.leads[1]];
        }
        total
    }

    /// The smaller of the two mean leads. In right data it is that of the model that did not write the tokens.
    fn lead(&self) -> f32 {
        self.leads[0].min(self.leads[1]) / self.steps.count as f32
    }
}

/// The shapes of both sides that have been seen, so that a repeat is not taken for fresh evidence.
struct Shapes([u64; 1024]);

impl Shapes {
    /// Adds a shape, unless it or one that differs in a single bit is there.
    fn insert(&mut self, shape: usize) -> bool {
        let has = |shape: usize| (self.0[shape / 64] >> (shape % 64)) & 1 == 1;
        let is_new = !has(shape) && !(0..2 * WINDOW).any(|bit| has(shape ^ (1 << bit)));
        self.0[shape / 64] |= u64::from(is_new) << (shape % 64);
        is_new
    }
}

/// A part's sums for each slice: over all tokens, and over the distinct ones, whose surroundings have a new shape.
struct Survey<'a> {
    all: [Sums; SLICES],
    distinct: [Sums; SLICES],
    /// Each distinct token's row and index.
    places: Vec<(&'a [Token], usize)>,
}

impl<'a> Survey<'a> {
    fn new(rows: &[&'a [Token]]) -> Self {
        let mut survey = Self { all: Default::default(), distinct: Default::default(), places: Vec::new() };
        let mut seen = Shapes([0; 1024]);
        for &row in rows {
            for at in 1..row.len() {
                let slice = at * SLICES / row.len();
                survey.all[slice].push(row[at - 1], row[at]);
                if seen.insert(u16::from_le_bytes(SIDES.map(|side| shape(row, at, side))).into()) {
                    survey.distinct[slice].push(row[at - 1], row[at]);
                    survey.places.push((row, at));
                }
            }
        }
        survey
    }

    /// The run of slices in which the sides are most surely apart.
    fn worst(&self) -> Range<usize> {
        let doubt = |slices: &Range<usize>| {
            let steps = Sums::total(&self.distinct[slices.clone()]).steps;
            (0.6 - steps.correlation()) * (steps.count as f32).sqrt()
        };
        let runs = (0..SLICES).flat_map(|start| (start + 1..=SLICES).map(move |end| start..end));
        let runs = runs.filter(|slices| slices.len() > 1 || slices.end == SLICES);
        runs.max_by(|a, b| doubt(a).total_cmp(&doubt(b))).expect("there are slices")
    }

    /// These slices, with those next to them in which the sides are apart too.
    fn widened(&self, slices: &Range<usize>) -> Range<usize> {
        let apart = |sums: &&Sums| sums.steps.correlation() < APART;
        let before = self.all[..slices.start].iter().rev().take_while(apart).count();
        slices.start - before..slices.end + self.all[slices.end..].iter().take_while(apart).count()
    }

    fn judge(&self, slices: Range<usize>) -> Measures {
        let [all, distinct] = [&self.all, &self.distinct].map(|sums| Sums::total(&sums[slices.clone()]));
        let correlation = all.steps.correlation().max(distinct.steps.correlation());
        let within = |&(row, at): &(&[Token], usize)| slices.contains(&(at * SLICES / row.len()));
        let is_apart = correlation < APART && distinct.steps.count >= FEWEST && distinct.steps.both_move();
        let total_lead = all.lead() * all.steps.count as f32;
        Measures {
            count: distinct.steps.count,
            correlation,
            lead: all.lead().min(distinct.lead()),
            is_balanced: all.steps.are_comparable() && 3.0 * total_lead >= all.leads[0].max(all.leads[1]),
            lag: is_apart.then(|| Lag::best(&self.places.iter().copied().filter(within).collect::<Vec<_>>())),
            slices: self.widened(&slices),
        }
    }
}

/// The shift of the teacher that brings the sides closest.
#[derive(Clone, Copy)]
struct Lag {
    /// How many tokens late the teacher is.
    by: isize,
    likeness: f32,
    /// By how much the likeness beats that of the next best shift. Periodic text fits several equally.
    margin: f32,
}

impl Lag {
    fn best(places: &[(&[Token], usize)]) -> Self {
        let mut lags = [Steps::default(); 2 * FURTHEST + 1];
        for &(row, at) in places {
            let student = row[at].step(row[at - 1], Side::Student);
            let reach = FURTHEST.min(row.len() / 2);
            for moved in at.saturating_sub(reach).max(1)..row.len().min(at + reach + 1) {
                lags[moved + FURTHEST - at].push(student, row[moved].step(row[moved - 1], Side::Teacher));
            }
        }
        let enough = (lags[FURTHEST].count / 3).max(WINDOW as u32);
        let mut fits: Vec<_> = (-(FURTHEST as isize)..).zip(lags).filter(|(_, steps)| steps.count >= enough).collect();
        fits.sort_by(|a, b| b.1.likeness().total_cmp(&a.1.likeness()));
        let [(by, likeness), (_, next)] =
            [0, 1].map(|rank| fits.get(rank).map_or((0, 0.0), |(by, steps)| (*by, steps.likeness())));
        Self { by, likeness, margin: if by == 0 { 0.0 } else { likeness - next.max(0.0) } }
    }

    /// The lag of one response, if it is clear.
    fn own(row: &[Token]) -> Option<isize> {
        let lag = Self::best(&(1..row.len()).map(|at| (row, at)).collect::<Vec<_>>());
        (lag.by != 0 && lag.likeness >= (3.0 / (row.len() as f32).sqrt()).clamp(0.3, 0.8)).then_some(lag.by)
    }
}

/// What some slices of a part show.
struct Measures {
    /// Where the sides are apart, if they are.
    slices: Range<usize>,
    /// The distinct tokens.
    count: u32,
    correlation: f32,
    lead: f32,
    /// Whether the sides vary alike and each often leads, which a weak student and its teacher do not.
    is_balanced: bool,
    /// Given if the sides are apart.
    lag: Option<Lag>,
}

impl Measures {
    /// How many standard errors a difference in a correlation or a lead comes to, at least.
    fn errors(&self, difference: f32) -> f32 {
        difference * (self.count as f32).sqrt()
    }

    /// How surely a shift fits better than the sides as they are, in standard errors.
    fn shift(&self) -> f32 {
        let clear = self.lag.filter(|lag| lag.likeness >= 0.5 && lag.margin >= 0.25);
        clear.map_or(0.0, |lag| self.errors(lag.likeness - self.correlation.max(0.0)))
    }

    fn is_fault(&self, is_picked: bool) -> bool {
        // Neither model can have sampled these tokens, if the other's log-probs are of the same ones.
        let impossible = self.errors(self.lead - MOST_LEAD);
        // Confident models have too few hard tokens to break that bound.
        let independent = !is_picked && self.count >= 600 && self.correlation <= 0.1 && self.is_balanced;
        let shift = self.shift();
        self.lag.is_some() && (impossible >= 4.5 || shift >= 8.0 || (impossible >= 2.0 && shift >= 4.5) || independent)
    }

    /// Where in the responses the slices are, as the end of a sentence.
    fn place(&self, part: &Part) -> String {
        let Range { start, end } = self.slices;
        let percent = |slice: usize| 100 * slice / SLICES;
        let token = part.start.map(|first| first + start * part.rows[0].len() / SLICES);
        let first_long = part.evidence.iter().find_map(|evidence| evidence.stretch.as_ref());
        match (token, first_long) {
            (Some(0), _) => String::new(),
            (Some(token), _) => format!(" from about active token {token}"),
            _ if start <= 1 && end >= SLICES - 1 => String::new(),
            (_, Some(stretch)) if start > 0 && stretch.start > 0 => {
                format!(" from partway through each response, such as from about active token {}", stretch.start)
            }
            _ if end >= SLICES - 1 => format!(" from about {}% of the way through each response", percent(start)),
            _ => format!(" from about {}% to {}% of the way through each response", percent(start), percent(end)),
        }
    }

    /// The lag and the figures that show it, if one lag is the likely cause.
    fn one_lag(&self, place: &str) -> Option<String> {
        let lag =
            self.lag.filter(|lag| self.errors(lag.likeness) >= 4.0 && lag.margin >= (0.4 * lag.likeness).min(0.2))?;
        let (late, entry) = lateness(lag.by);
        let figures = format!("{:.2}, and teacher[i] by {:.2}", lag.likeness, self.correlation);
        Some(format!("the teacher is {late}{place}; {entry} correlates with student[i] by {figures}"))
    }

    fn cause(&self, part: &Part, survey: &Survey) -> (Kind, String) {
        let (place, correlation) = (self.place(part), self.correlation);
        // A drift that starts at another place in each response is clearest at their ends.
        let is_slight = |ends: &Measures| ends.lag.is_some_and(|lag| lag.by.abs() <= 2);
        let at_the_end = || Some(survey.judge(SLICES - 2..SLICES)).filter(is_slight)?.one_lag(&place);
        let is_clear = self.lag.is_some_and(|lag| lag.likeness >= 0.3);
        if let Some(particulars) = self.one_lag(&place).filter(|_| is_clear).or_else(at_the_end) {
            return (Kind::ShiftedTeacher, particulars);
        }
        const ENOUGH_ROWS: usize = 32;
        let longest = part
            .evidence
            .iter()
            .map(|evidence| evidence.stretch.as_ref().map_or(&*evidence.sample, |stretch| &stretch.tokens));
        let rows: Vec<_> = longest.filter(|row| row.len() >= 2 * WINDOW).take(ENOUGH_ROWS).collect();
        let mut lags: Vec<isize> = rows.iter().filter_map(|row| Lag::own(row)).collect();
        lags.sort_unstable();
        if lags.is_empty() || 2 * lags.len() < rows.len() {
            // A shift of one token sets each step against its neighbour, which mostly goes the other way.
            if correlation <= -0.3 {
                let figures = format!("the sides' steps correlate by {correlation:.2}");
                return (Kind::ShiftedTeacher, format!("the teacher is likely one token off{place}: {figures}"));
            }
            let figures = format!("their steps correlate by {correlation:.2}, and no shift mends that");
            return (Kind::UnrelatedSides, format!("the sides are unrelated{place}: {figures}"));
        }
        let [least, most] = [lags.len() / 8, lags.len() - 1 - lags.len() / 8].map(|rank| lateness(lags[rank]).0);
        let lag =
            if least == most { least } else { format!("at a lag that varies by response, from {least} to {most}") };
        (Kind::ShiftedTeacher, format!("the teacher is {lag}{place}"))
    }
}

/// A lag in words, and the teacher's entry that belongs with `student[i]`.
fn lateness(by: isize) -> (String, String) {
    let (way, sign) = if by > 0 { ("late", '+') } else { ("early", '-') };
    let tokens = if by.abs() == 1 { "one token".into() } else { counted(by.unsigned_abs(), "token") };
    (format!("{tokens} {way}"), format!("teacher[i {sign} {}]", by.abs()))
}

/// Finds a side that cannot be a model's opinion of text that the other side reads with ease.
fn senseless_side(part: &Part, whole: &Measures, author: Side) -> Option<String> {
    /// No model averages less than this on its own samples, unless its vocabulary has over 400,000 tokens.
    const BELOW_CHANCE: f32 = -13.0;
    let tokens = || part.rows.iter().copied().flatten();
    let share = |side, of: &dyn Fn(u8) -> bool| {
        tokens().filter(|token| of(token.of(side))).count() as f32 / tokens().count() as f32
    };
    SIDES.into_iter().find_map(|side| {
        let first = tokens().next()?.of(side);
        let is_fluent =
            share(other(side), &|value| value < HARD) >= 0.1 && share(other(side), &|value| value >= HARD) >= 0.03;
        // A teacher that was shown the answer may rightly be next to 0 throughout.
        let is_constant = first >= surprise(-0.01) && tokens().all(|token| token.of(side) == first);
        if !is_fluent || !(is_constant || share(side, &|value| value < surprise(-2.0)) <= 0.03) {
            return None;
        }
        let mean = tokens().map(|token| logp(token.of(side))).sum::<f32>() / tokens().count() as f32;
        // An untrained student is flat, and rightly so.
        let is_senseless = match side {
            _ if is_constant && mean <= BELOW_CHANCE => true,
            _ if whole.count < FEWEST || whole.correlation >= APART => false,
            Side::Teacher => is_constant || mean <= -8.0,
            Side::Student => mean <= BELOW_CHANCE && author == Side::Student,
        };
        is_senseless.then(|| match is_constant {
            true => {
                let digits = if mean <= -10.0 { 0 } else { 2 };
                format!("the {side} is constant, about {mean:.digits$} on every token, as a filled-in value is")
            }
            false => {
                format!("the {side} finds no token likely and averages {mean:.1}, as with ids of another vocabulary")
            }
        })
    })
}

/// Finds a side that has runs of a marker where the other has log-probs, as when a reply was cut short and filled out.
fn marked_side(part: &Part, whole: &Measures) -> Option<String> {
    const RUN: usize = 4;
    let runs = || part.rows.iter().flat_map(|row| row.windows(RUN));
    SIDES.into_iter().find_map(|side| {
        let is_marked = |run: &&[Token]| {
            let value = run[0].of(side);
            value >= MARKER && run.iter().all(|token| token.of(side) == value && token.of(other(side)) < MARKER)
        };
        let value = logp(runs().find(is_marked)?[0].of(side));
        ((whole.count >= FEWEST || part.start.is_some()) && runs().filter(is_marked).count() * 10 >= runs().count())
            .then(|| format!("the {side} is constant for long runs, about {value:.0}, as a filled-in value is"))
    })
}

/// Finds sides that describe different tokens, in responses that `author` wrote.
pub(super) fn fault(part: &Part, author: Side) -> Option<(Kind, String)> {
    let survey = Survey::new(&part.rows);
    let whole = survey.judge(0..SLICES);
    if let Some(cause) = senseless_side(part, &whole, author).or_else(|| marked_side(part, &whole)) {
        return Some((Kind::UnrelatedSides, format!("the sides are unrelated: {cause}")));
    }
    let worst = Some(survey.worst()).filter(|slices| slices.len() < SLICES).map(|slices| survey.judge(slices));
    let found = worst.into_iter().chain([whole]).find(|measures| measures.is_fault(part.is_picked))?;
    Some(found.cause(part, &survey))
}

/// A note, unless a part without a fault is clearly aligned.
pub(super) fn doubt(part: &Part) -> Option<(Kind, String)> {
    let survey = Survey::new(&part.rows);
    let (whole, worst) = (survey.judge(0..SLICES), survey.judge(survey.worst()));
    if worst.shift() >= 4.0 {
        return Some((Kind::PossibleShift, worst.cause(part, &survey).1));
    }
    let cause = match whole.count {
        0 => format!("no response has {WINDOW} active tokens"),
        _ if whole.correlation >= APART && whole.errors(whole.correlation) >= 4.0 => return None,
        count if count < FEWEST || whole.correlation >= APART => {
            "there are too few tokens, once repeats are set aside".into()
        }
        _ => format!("the sides' steps correlate by only {:.2}, as with a weak student", whole.correlation),
    };
    Some((Kind::UnknownAlignment, cause))
}

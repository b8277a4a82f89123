//! Runs of numbers in the form that log-probs nearly always have: `-d.ddd`, perhaps with `e-0d`, and a comma.
//!
//! A general parser branches on the number of digits, which varies at random from one log-prob to the next.
//! This reads a fixed 24 bytes and does not. What it is unsure of, it leaves to the general parser.
//!
//! It is worth keeping only while the whole command is at least 1.5 times as fast with it. On the 1 GB file of
//! benches/jsonl.py, `select` took 1.6 times as long with jiter's own loop over each list (two Zen 5 cores).

/// The most decimal places, the exponent included: 5^27 is the last power that fits in 63 bits.
const PLACES: usize = 27;
/// Bytes that must be readable before and after a number's start.
const BEFORE: usize = 24;
const AFTER: usize = 40;

/// 10^-n as `(m, e)`: m has its top bit set, and 10^-n lies in `[m, m + 1) * 2^e`.
const TENTHS: [(u64, i32); PLACES + 1] = {
    let (mut table, mut n) = ([(0, 0); PLACES + 1], 1);
    while n <= PLACES {
        let five = 5u128.pow(n as u32);
        let shift = 64 + five.ilog2();
        table[n] = (((1 << shift) / five) as u64, -(shift as i32) - n as i32);
        n += 1;
    }
    table
};

/// 10^n, up to the last for which a digit before n places still fits in a u64; then 0.
const TENS: [u64; 25] = {
    let (mut table, mut n) = ([0; 25], 0);
    while n <= 18 {
        table[n] = 10u64.pow(n as u32);
        n += 1;
    }
    table
};

/// The 24 bytes from `n` on turn the last `n` of 24 digits into their values, and the rest into 0.
const LAST_DIGITS: [u8; 48] = {
    let (mut table, mut at) = ([0; 48], 24);
    while at < 48 {
        table[at] = 0x0f;
        at += 1;
    }
    table
};

#[inline(always)]
fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(bytes[at..at + 8].try_into().expect("eight bytes"))
}

/// How many of a word's bytes are digits before the first that is not.
#[inline(always)]
fn leading_digits(word: u64) -> usize {
    const EACH: u64 = u64::MAX / 255;
    let values = word ^ (0x30 * EACH);
    // A carry out of one byte can spoil only those after it, and that byte is already no digit.
    ((values | values.wrapping_add(6 * EACH)) & (0xf0 * EACH)).trailing_zeros() as usize / 8
}

/// The number whose eight digits are this word's bytes: pairs are joined, then fours, then both halves.
#[inline(always)]
fn join(digits: u64) -> u64 {
    let pairs = (digits.wrapping_mul(10 << 8 | 1) >> 8) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs.wrapping_mul(100 << 16 | 1) >> 16) & 0x0000_ffff_0000_ffff;
    fours.wrapping_mul(10_000 << 32 | 1) >> 32
}

/// `digits * 10^-places`, correctly rounded, unless it is too near the middle of two floats to tell.
#[inline(always)]
fn nearest(digits: u64, places: usize) -> Option<f64> {
    let &(tenth, exponent) = TENTHS.get(places)?;
    if digits == 0 {
        return Some(0.0);
    }
    let shift = digits.leading_zeros();
    // The exact product lies in [top, top + 2). Rounding is monotonic, so if both ends agree, so does all between.
    let top = ((u128::from(digits << shift) * u128::from(tenth)) >> 65) as i64;
    let scale = f64::from_bits(((1023 + 65 + exponent - shift as i32) as u64) << 52);
    (top as f64 == (top + 2) as f64).then_some(top as f64 * scale)
}

/// The number at `BEFORE`, and its length with the comma and space after it.
#[inline(always)]
fn entry(window: &[u8; BEFORE + AFTER]) -> Option<(f64, usize)> {
    let [b'-', unit @ b'0'..=b'9', b'.', ..] = window[BEFORE..] else { return None };
    // The digits after the point fill up to three words. A word counts only if the one before it is all digits.
    let fraction = BEFORE + 3;
    let first = leading_digits(word(window, fraction));
    let second = leading_digits(word(window, fraction + 8));
    let third = leading_digits(word(window, fraction + 16));
    let mut places = first + (first / 8) * (second + (second / 8) * third);
    let (mut end, unit) = (fraction + places, u64::from(unit - b'0'));
    // The 24 bytes that end with the last digit, less all that are not of the fraction.
    let high = join(word(window, end - 24) & word(&LAST_DIGITS, places));
    let middle = join(word(window, end - 16) & word(&LAST_DIGITS, places + 8));
    let low = join(word(window, end - 8) & word(&LAST_DIGITS, places + 16));
    if places == 0 || high >= 1000 || (unit > 0) & (TENS[places] == 0) {
        return None;
    }
    let digits = unit * TENS[places] + high * TENS[16] + middle * TENS[8] + low;
    if let [b'e', b'-', tens @ b'0'..=b'9', ones @ b'0'..=b'9', ..] = window[end..] {
        (places, end) = (places + usize::from(10 * (tens - b'0') + ones - b'0'), end + 4);
    }
    let length = match window[end..] {
        [b',', b' ', ..] => end + 2 - BEFORE,
        [b',', ..] => end + 1 - BEFORE,
        _ => return None,
    };
    Some((-nearest(digits, places)?, length))
}

/// Appends such numbers from `at` on, and returns where the next entry starts.
/// It stops after a few thousand, so that the caller can enforce its limit.
#[inline(never)]
pub(super) fn run(text: &[u8], mut at: usize, out: &mut Vec<f64>) -> usize {
    let text = &text[..text.len().min(at + (1 << 16))];
    while let Some((value, length)) = text.get(at.wrapping_sub(BEFORE)..).and_then(<[u8]>::first_chunk).and_then(entry)
    {
        out.push(value);
        at += length;
    }
    at
}

/// Moves past whole numbers of up to eight digits and their commas, as in a list of token ids.
pub(super) fn skip_integers(text: &[u8], mut at: usize) -> usize {
    while let Some(window) = text[at..].first_chunk::<10>() {
        let digits = leading_digits(word(window, 0));
        if digits == 0 || window[digits] != b',' || (window[0] == b'0' && digits > 1) {
            break;
        }
        at += digits + 1 + usize::from(window[digits + 1] == b' ');
    }
    at
}

//! Money as an integer, so that every report agrees to the last digit.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub};
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Invalid;

const DECIMALS: usize = 9;
const NANOS_PER_DOLLAR: i64 = 1_000_000_000;

/// US dollars, in billionths. Never negative: arithmetic stops at zero and at the maximum.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Usd(i64);

impl Usd {
    pub const ZERO: Self = Self(0);
    pub const MAX: Self = Self(i64::MAX);

    pub const fn from_nanos(nanos: i64) -> Self {
        Self(if nanos < 0 { 0 } else { nanos })
    }

    pub const fn nanos(self) -> i64 {
        self.0
    }

    /// Rounds to the nearest billionth.
    pub fn from_dollars(dollars: f64) -> Result<Self, Invalid> {
        format!("{dollars:.DECIMALS$}").parse()
    }

    /// The cost of `count` units when this is the price of `per` of them, rounded up.
    pub fn times(self, count: u64, per: u64) -> Self {
        let nanos = (self.0.unsigned_abs() as u128 * count as u128).div_ceil(per.max(1) as u128);
        i64::try_from(nanos).map_or(Self::MAX, Self)
    }
}

impl Add for Usd {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl AddAssign for Usd {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sub for Usd {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self::from_nanos(self.0 - other.0)
    }
}

impl Sum for Usd {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
    }
}

impl FromStr for Usd {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let invalid = || {
            Invalid(format!(
                "{text:?} is not an amount of dollars such as 5 or 0.25 (from 0 to 9 billion, at most 9 decimals)"
            ))
        };
        let amount = text.trim();
        let amount = amount.strip_prefix('$').unwrap_or(amount);
        let (whole, fraction) = amount.split_once('.').unwrap_or((amount, ""));
        let digits = format!("{whole}{fraction:0<DECIMALS$}");
        let empty = whole.is_empty() && fraction.is_empty();
        if empty || fraction.len() > DECIMALS || !digits.bytes().all(|b| b.is_ascii_digit()) {
            return Err(invalid());
        }
        digits.parse().map(Self).map_err(|_| invalid())
    }
}

/// Exact, with at least two decimals and no sign: `5.00`, `0.000123`.
impl fmt::Display for Usd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut fraction, mut width) = (self.0 % NANOS_PER_DOLLAR, DECIMALS);
        while width > 2 && fraction % 10 == 0 {
            fraction /= 10;
            width -= 1;
        }
        write!(f, "{}.{fraction:0width$}", self.0 / NANOS_PER_DOLLAR)
    }
}

impl Serialize for Usd {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Usd {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "an amount of dollars, such as 5 or \"0.25\"")]
        enum Typed {
            Number(f64),
            Text(String),
        }
        match Typed::deserialize(input)? {
            // Adding zero makes -0 into 0.
            Typed::Number(dollars) => Self::from_dollars(dollars + 0.0),
            Typed::Text(text) => text.parse(),
        }
        .map_err(serde::de::Error::custom)
    }
}

/// An amount in a call of the API. It takes exactly what the OpenAPI document says.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct UsdInput(pub Usd);

impl UsdInput {
    pub const MAX_DOLLARS: i64 = 9_000_000_000;
}

impl FromStr for UsdInput {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        text.parse().map(Self)
    }
}

impl<'de> Deserialize<'de> for UsdInput {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let typed = serde_json::Value::deserialize(input)?;
        let is_padded = typed.as_str().is_some_and(|text| text.trim() != text);
        let amount = Usd::deserialize(typed).map_err(serde::de::Error::custom)?;
        if is_padded || amount.0 > Self::MAX_DOLLARS * NANOS_PER_DOLLAR {
            return Err(serde::de::Error::custom("an amount is at most 9 billion, with no spaces"));
        }
        Ok(Self(amount))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_print_exactly() {
        for (typed, shown) in [("5", "5.00"), ("$.5", "0.50"), ("0.000000001", "0.000000001")] {
            assert_eq!(typed.parse::<Usd>().unwrap().to_string(), shown);
        }
        assert_eq!(serde_json::from_str::<Usd>("0.1").unwrap().nanos(), 100_000_000);
    }

    #[test]
    fn what_is_not_money_is_refused() {
        for text in ["", ".", "-1", "1e3", "1,5", "NaN", "0.0000000001", "99999999999"] {
            assert!(text.parse::<Usd>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn costs_round_up_and_never_wrap() {
        assert_eq!(Usd::from_nanos(18_750_000).times(1, 1_000_000).nanos(), 19);
        assert_eq!(Usd::MAX.times(u64::MAX, 1), Usd::MAX);
        assert_eq!(Usd::ZERO - Usd::MAX, Usd::ZERO);
    }
}

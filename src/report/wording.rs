//! Numbers and names as a reader would have them.

use std::fmt::Display;

use itertools::Itertools;

/// For a figure that there is none of.
pub const ABSENT: &str = "–";

/// To three significant digits.
pub fn figure(value: impl Into<Option<f64>>) -> String {
    match value.into() {
        None => ABSENT.into(),
        Some(0.0) => "0".into(),
        Some(value) if !(1e-3..1e6).contains(&value.abs()) => format!("{value:.1e}"),
        Some(value) => format!("{value:.*}", (2.0 - value.abs().log10().floor()).max(0.0) as usize),
    }
}

pub fn percent(share: impl Into<Option<f64>>) -> String {
    share.into().map_or(ABSENT.into(), |share| format!("{:.1}%", 100.0 * share).replace(".0%", "%"))
}

/// With commas between thousands.
pub fn count(number: impl Display) -> String {
    number.to_string().as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).join(",")
}

/// Such as "1 layer" or "30 layers".
pub fn several(number: usize, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// An identifier such as `no_match`.
pub fn words(identifier: impl Display) -> String {
    identifier.to_string().replace('_', " ")
}

/// Such as "1, 2 and 3".
pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    match items.into_iter().map(|item| item.to_string()).collect_vec().as_slice() {
        [] => "none".into(),
        [only] => only.clone(),
        [first @ .., last] => format!("{} and {last}", first.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_their_size_and_sign() {
        assert_eq!(
            [17.83, -0.04281, 26_590.4, 7.04e-20, 0.0].map(figure),
            ["17.8", "-0.0428", "26590", "7.0e-20", "0"]
        );
        assert_eq!(
            [percent(1.0), percent(0.2741), count(134_515_008), list([1, 2, 3])],
            ["100%", "27.4%", "134,515,008", "1, 2 and 3"]
        );
    }
}

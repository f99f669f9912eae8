//! Text that users attach to stored things.

use std::{fmt, str::FromStr};

use super::{Error, Result, ensure, json_as_text};

/// The name of a registered model or a stored set. With no colon, it can never be read as a source.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Name(String);

json_as_text!(Name, "Up to 200 characters, with no colon.", "base-135m", 200);

/// Free text by which a caller finds a job again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label(String);

json_as_text!(Label, "Up to 200 characters.", "case-17", 200);

fn one_line(text: &str, what: &str) -> Result<String> {
    ensure!(
        (1..=200).contains(&text.chars().count()) && !text.contains(char::is_control),
        InvalidRequest,
        "a {what} has 1 to 200 characters and no control characters"
    );
    Ok(text.into())
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(!text.contains(':'), InvalidRequest, "a name cannot hold a colon");
        one_line(text, "name").map(Self)
    }
}

impl FromStr for Label {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        one_line(text, "label").map(Self)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

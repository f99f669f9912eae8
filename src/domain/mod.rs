//! The shared vocabulary: digests, model names, job states, error codes, and a plain matrix with loops over it.

mod digest;
mod error;
mod job;
mod model_name;
mod name;
mod progress;
mod rows;
mod scope;
mod seed;
pub mod simd;

pub use digest::{Digest, FileEntry, Manifest};
pub use error::{Code, Error, Result};
pub(crate) use error::{ensure, fail};
pub use job::{Artifact, Depth, JobKind, JobStatus, Lane};
pub use model_name::{HubRepo, Location, ModelName};
pub use name::{Label, Name};
pub use progress::Progress;
pub use rows::Rows;
pub use scope::Scope;
pub use seed::Seed;

/// Gives a type with `Display` and `FromStr` its JSON form: that same text.
macro_rules! json_as_text {
    ($type:ty, $description:literal, $example:literal $(, $longest:literal)?) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, out: S) -> std::result::Result<S::Ok, S::Error> {
                out.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> std::result::Result<Self, D::Error> {
                String::deserialize(input)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl TryFrom<String> for $type {
            type Error = $crate::domain::Error;

            fn try_from(text: String) -> $crate::domain::Result<Self> {
                text.parse()
            }
        }

        impl utoipa::PartialSchema for $type {
            fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
                utoipa::openapi::ObjectBuilder::new()
                    .schema_type(utoipa::openapi::Type::String)
                    .description(Some($description))
                    .examples([$example])
                    $(.min_length(Some(1)).max_length(Some($longest)))?
                    .into()
            }
        }

        impl utoipa::ToSchema for $type {}
    };
}
use json_as_text;

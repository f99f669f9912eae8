//! Lists, a page at a time and newest first.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use uuid::Uuid;

use crate::{
    domain::{Result, ensure},
    store::Page,
};

const MAX_LIMIT: u32 = 1000;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The `next_cursor` of the page before.
    pub cursor: Option<Uuid>,
    /// By default 100.
    #[param(minimum = 1, maximum = 1000)]
    pub limit: Option<u32>,
}

#[derive(Serialize, ToSchema)]
pub struct List<T> {
    pub items: Vec<T>,
    /// Null on the last page.
    pub next_cursor: Option<Uuid>,
}

impl Paging {
    /// Fetches one item more than is shown, to learn whether there is another page.
    pub async fn list<T, F: Future<Output = Result<Vec<T>>>>(
        self,
        id: impl Fn(&T) -> Uuid,
        fetch: impl FnOnce(Page) -> F,
    ) -> Result<List<T>> {
        let limit = self.limit.unwrap_or(100);
        ensure!((1..=MAX_LIMIT).contains(&limit), InvalidRequest, "limit must lie between 1 and {MAX_LIMIT}");
        let mut items = fetch(Page { after: self.cursor, limit: i64::from(limit) + 1 }).await?;
        let more = items.drain(items.len().min(limit as usize)..).count() > 0;
        Ok(List { next_cursor: items.last().filter(|_| more).map(id), items })
    }
}

impl<T> List<T> {
    pub fn try_map<U>(self, show: impl Fn(T) -> Result<U>) -> Result<List<U>> {
        Ok(List { items: self.items.into_iter().map(show).collect::<Result<_>>()?, next_cursor: self.next_cursor })
    }
}

//! The reference library as a family tree.

use axum::{Extension, Json};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::App;
use crate::{domain::Result, library::family_tree::FamilyTree, store::Project};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(get_family_tree))
}

/// Show how the references are related, by their cards and by the attributions that have been run on them.
#[utoipa::path(get, path = "/v1/family-tree", tag = "models", responses((status = 200, description = "The tree", body = FamilyTree)))]
async fn get_family_tree(Extension(project): Extension<Project>) -> Result<Json<FamilyTree>> {
    FamilyTree::of(&project).await.map(Json)
}

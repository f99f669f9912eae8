//! Which parents attributions have found.

use uuid::Uuid;

use super::{Attempt, Project};
use crate::domain::{Digest, Result};

#[derive(sqlx::FromRow)]
pub struct Descent {
    pub digest: String,
    pub parents: Vec<String>,
    pub relation: String,
    pub job_id: Uuid,
}

impl Attempt {
    pub async fn note_descent(&self, child: Digest, parents: &[Digest], relation: &str) -> Result<()> {
        let sql = "INSERT INTO descents (project_id, digest, parents, relation, job_id) VALUES ($1, $2, $3, $4, $5)
                   ON CONFLICT (project_id, digest) DO UPDATE SET parents = $3, relation = $4, job_id = $5";
        let parents: Vec<_> = parents.iter().map(Digest::to_string).collect();
        let query =
            sqlx::query(sql).bind(self.project.id).bind(child.to_string()).bind(parents).bind(relation).bind(self.job);
        query.execute(&self.project.pool).await?;
        Ok(())
    }
}

impl Project {
    /// Of the library's references, from jobs that succeeded.
    pub async fn descents(&self) -> Result<Vec<Descent>> {
        let sql = "SELECT digest, parents, relation, job_id FROM descents d JOIN jobs ON jobs.id = job_id AND status = 'succeeded'
                   WHERE d.project_id = $1 AND digest IN (SELECT digest FROM models WHERE project_id = $1 AND reference) ORDER BY job_id";
        Ok(sqlx::query_as(sql).bind(self.id).fetch_all(&self.pool).await?)
    }
}

-- What the latest attribution that found a model's parents said, for the family tree. Results are too large to search.
CREATE TABLE descents (
    project_id uuid NOT NULL,
    digest text NOT NULL,
    parents text[] NOT NULL,
    relation text NOT NULL,
    job_id uuid NOT NULL REFERENCES jobs ON DELETE CASCADE,
    PRIMARY KEY (project_id, digest),
    FOREIGN KEY (project_id, digest) REFERENCES contents ON DELETE CASCADE
);
CREATE INDEX ON descents (job_id);

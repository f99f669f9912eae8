-- What a model declared of itself when it was registered: its licence, its base and its Hub dates.
-- It belongs to the registration, since the same weights may come with different cards.
ALTER TABLE models ADD COLUMN card json NOT NULL DEFAULT '{}';

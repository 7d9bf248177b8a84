"""Event tables, their checks, designs and the timeline of each subject."""

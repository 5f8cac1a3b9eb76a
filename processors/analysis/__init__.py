"""Questions asked after the fact: report tables, explanations and inspection."""

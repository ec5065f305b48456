"""Analysis of dissected calls: sessions, statistics, findings and the HTML report."""

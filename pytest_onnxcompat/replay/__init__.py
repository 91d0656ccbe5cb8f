"""Recording a test's checks, and making them again without the test or torch."""

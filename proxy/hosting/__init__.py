"""Starting and stopping model servers, and finding room for them on the cards."""

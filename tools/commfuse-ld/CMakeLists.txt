commfuse_tool(commfuse-ld commfuseLdMain)

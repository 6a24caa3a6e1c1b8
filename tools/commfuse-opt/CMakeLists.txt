commfuse_tool(commfuse-opt)
